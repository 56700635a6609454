/*
 * setbacks.h
 *		What a subscription's next worker must do differently from the last.
 */
#ifndef PARALLEL_APPLY_SETBACKS_H
#define PARALLEL_APPLY_SETBACKS_H

typedef enum SetbackKind
{
	SETBACK_COPY_FAILED,		/* a table's OID */
	SETBACK_COPY_CUT_OFF,		/* the same, if it lost its connection */
} SetbackKind;

extern void setbacks_init(void);
extern void setback_note(SetbackKind kind, uint32 subject);
extern bool setback_is_noted(SetbackKind kind, uint32 subject);

#endif							/* PARALLEL_APPLY_SETBACKS_H */
