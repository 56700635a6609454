/*
 * errors.h
 *		Catches an error, so that the caller can decide when it is raised.
 */
#ifndef PARALLEL_APPLY_ERRORS_H
#define PARALLEL_APPLY_ERRORS_H

extern ErrorData *catch_error(void (*work) (void *argument), void *argument, MemoryContext memory);
extern bool error_came_from_outside(const ErrorData *error);

#endif							/* PARALLEL_APPLY_ERRORS_H */
