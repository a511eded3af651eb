// What the files behind expr.h share.
#ifndef OSH_IR_POLYNOMIAL_H
#define OSH_IR_POLYNOMIAL_H

#include "ir/expr.h"

// Sorts and merges the terms, in place, and interns their sum.
osh_expr osh_sum_of_terms(osh_context *cx, osh_term *terms, int count);
// `low` and `high` bound the atom; its other facts come from its operands.
osh_expr osh_intern_atom(osh_context *cx, osh_atom atom, int64_t low, int64_t high);
// An atom whose operands commute, with those in order.
osh_atom osh_commuting_atom(osh_atom_kind kind, osh_expr a, osh_expr b);
// Applies a two-operand atom's operation, simplifying where it can.
osh_expr osh_apply(osh_context *cx, osh_atom_kind kind, osh_expr left, osh_expr right);

#endif
