/*
 * survey.h
 *		In the leader: which rows and tables a transaction touches.
 */
#ifndef PARALLEL_APPLY_SURVEY_H
#define PARALLEL_APPLY_SURVEY_H

#include "../apply_stats.h"
#include "../rows/sources.h"
#include "tracker.h"

/* Valid until the next survey. */
typedef struct Survey
{
	ApplyCounter serial_cause;	/* NOT_SERIAL if a worker may apply it */
	List	   *sources;
	Access	   *accesses;
	int			access_count;
} Survey;

extern const Survey *survey_transaction(const Transaction *transaction);
extern void survey_forget_accesses(void);
extern bool survey_blame(const Source *source);

#endif							/* PARALLEL_APPLY_SURVEY_H */
