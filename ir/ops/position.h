// Telling a rank where its part lies. The site's cut must be contiguous.
#ifndef OSH_IR_OPS_POSITION_H
#define OSH_IR_OPS_POSITION_H

#include "ir/ops/common.h"

// The first position that this rank holds, as an int64 scalar.
osh_value *osh_first_position(const osh_site *site);
// int64 `first`, `first + 1`, ...: `count` numbers along `dim` of a tensor whose other `rank - 1` dimensions are 1.
osh_value *osh_emit_count_from(osh_builder *builder, osh_expr first, osh_expr count, int dim, int rank);
// This rank's positions as int64, along `dim` of a tensor of `rank` whose other dimensions are 1.
osh_value *osh_emit_positions(osh_site *site, int dim, int rank);
// A dimension that input 0 and every output share, and that is cut into contiguous ranges.
osh_factor *osh_add_positions(osh_rule *rule, const char *name, int dim, void (*localize)(osh_site *));

#endif
