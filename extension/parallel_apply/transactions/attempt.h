/*
 * attempt.h
 *		Runs work whose errors are not for the user to see.
 */
#ifndef PARALLEL_APPLY_ATTEMPT_H
#define PARALLEL_APPLY_ATTEMPT_H

extern bool attempt(void (*work) (void *argument), void *argument);
extern void attempt_note_step(void);

#endif							/* PARALLEL_APPLY_ATTEMPT_H */
