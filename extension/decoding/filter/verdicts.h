/*
 * verdicts.h
 *		Asks the catalogs which rows of a relation pgoutput will not send.
 */
#ifndef FILTER_VERDICTS_H
#define FILTER_VERDICTS_H

#include "replication/logical.h"
#include "watch.h"

typedef struct Verdict
{
	RelFileLocator file;
	uint32		unsent;			/* a set of RowKinds; empty when in doubt */
	List	   *rests_on;		/* the OIDs of the relations that decide this */
	List	   *ancestors;		/* those of them that could move to a
								 * published schema */
} Verdict;

/* Those that hold for all transactions without DDL.  Start with only the context set. */
typedef struct Verdicts
{
	MemoryContext context;		/* their own */
	HTAB	   *by_file;
	Watch		watch;
	Verdict		unshared;		/* the latest that is not in by_file */
} Verdicts;

extern const Verdict *verdict_on(Verdicts *verdicts, LogicalDecodingContext *ctx, ReorderBufferTXN *txn, RelFileLocator file);
extern void verdicts_note_commit(Verdicts *verdicts, const SharedInvalidationMessage *messages, uint32 count);

#endif							/* FILTER_VERDICTS_H */
