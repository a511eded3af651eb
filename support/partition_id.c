#include "support/partition_id.h"

#include "support/text.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void osh_check_data_id(osh_arena *arena, const char *folder, int rank, const char *id) {
    enum { MARK_LENGTH = sizeof OSH_DATA_MARK - 1, LENGTH = MARK_LENGTH + OSH_ID_LENGTH };
    const char *path = osh_format(arena, "%s/" OSH_DATA_FILE, folder, rank);
    char end[LENGTH + 1] = "";
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return;
    bool is_marked = lseek(descriptor, -LENGTH, SEEK_END) >= 0 && read(descriptor, end, LENGTH) == LENGTH &&
                     !memcmp(end, OSH_DATA_MARK, MARK_LENGTH);
    close(descriptor);
    if (is_marked && strcmp(end + MARK_LENGTH, id) != 0)
        osh_fail(arena, "%s is from another partition: its " OSH_ID_KEY " is %s, not %s", path,
                 osh_printable(arena, end + MARK_LENGTH), id);
}
