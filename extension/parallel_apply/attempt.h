/*
 * attempt.h
 *		Runs work whose errors are not for the user to see.
 */
#ifndef PARALLEL_APPLY_ATTEMPT_H
#define PARALLEL_APPLY_ATTEMPT_H

extern ErrorData *catch_error(void (*work) (void *argument), void *argument, MemoryContext memory);
extern bool attempt(void (*work) (void *argument), void *argument);

#endif							/* PARALLEL_APPLY_ATTEMPT_H */
