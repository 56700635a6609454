/*
 * batcher.c
 *		In the leader: buffers transactions, and packs whole ones into batches.
 */
#include "postgres.h"

#include "headway.h"

#include "access/commit_ts.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "libpq/pqformat.h"
#include "parallel_apply.h"
#include "utils/memutils.h"

/* A batch that has grown to this takes no further transaction. */
#define BATCH_BYTES			(256 * 1024)

/* The tracker is swept when it has grown by this much, and drained beyond that. */
#define TRACKER_SWEEP_ROWS	8192
#define TRACKER_MAX_ROWS	200000

/* What a whole transaction does. */
typedef struct Survey
{
	ApplyCounter serial_cause;
	bool		needs_classifying;
	bool		must_keep_order;
	uint32		origin_hash;
	XLogRecPtr	final_lsn;
	int			access_count;
	List	   *sources;
} Survey;

/* The open batch's transactions, then the one being received. */
static StringInfoData records;
static int	whole_length;

static Batch open_batch;
static List *open_sources;
static uint32 open_origin_hash;

static Tracker *tracker = NULL;
static uint32 rows_after_sweep;
static Access *accesses;
static int	access_capacity = 256;
static MemoryContext survey_memory;

/* Advances the run's cursor, and points message at the record passed. */
bool
record_next(StringInfo run, StringInfo message)
{
	uint32		length;

	if (run->cursor >= run->len)
		return false;
	memcpy(&length, run->data + run->cursor, sizeof(length));
	initReadOnlyStringInfo(message, run->data + run->cursor + sizeof(length), length);
	run->cursor += sizeof(length) + length;
	return true;
}

/* Hands the messages to core, exactly as if they had just arrived. */
void
records_apply(const char *data, uint32 length)
{
	StringInfoData run;
	StringInfoData message;

	initReadOnlyStringInfo(&run, unconstify(char *, data), length);
	while (record_next(&run, &message))
	{
		CHECK_FOR_INTERRUPTS();
		MemoryContextSwitchTo(ApplyMessageContext);
		if (message.data[0] != RECORD_SOURCE)
			apply_dispatch(&message);
		MemoryContextReset(ApplyMessageContext);
	}
	MemoryContextSwitchTo(ApplyMessageContext);
}

/* For a new pool. */
void
batcher_reset(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	if (tracker == NULL)
	{
		initStringInfo(&records);
		accesses = palloc_array(Access, access_capacity);
		survey_memory = AllocSetContextCreate(TopMemoryContext, "pg_headway survey", ALLOCSET_DEFAULT_SIZES);
	}
	else
		tracker_destroy(tracker);
	tracker = tracker_create();
	MemoryContextSwitchTo(caller);
	rows_after_sweep = 0;
	table_trees_reset_accesses();
}

bool
batcher_has_partial(void)
{
	return records.len > whole_length;
}

bool
batcher_has_whole(void)
{
	return whole_length > 0;
}

static uint32
largest_transaction(void)
{
	return pool->buffer_size / 4;
}

static void
append_record(StringInfo message)
{
	uint32		length = message->len - message->cursor;

	appendBinaryStringInfoNT(&records, &length, sizeof(length));
	appendBinaryStringInfoNT(&records, message->data + message->cursor, length);
}

/* Returns false, and takes nothing, if the transaction would grow too large. */
bool
batcher_append(StringInfo message)
{
	if ((Size) records.len - whole_length + message->len > largest_transaction())
		return false;
	append_record(message);
	return true;
}

static uint32
source_record_length(const Source *source)
{
	return 1 + sizeof(SourceRecord) + source->description.len;
}

static uint32
source_records_length(const List *sources)
{
	uint32		length = 0;

	foreach_ptr(Source, source, sources)
		length += sizeof(uint32) + source_record_length(source);
	return length;
}

static char *
put(char *place, const void *data, size_t length)
{
	memcpy(place, data, length);
	return place + length;
}

/* A batch describes its own relations, so any worker can take it. */
static void
copy_open_batch(char *place)
{
	foreach_ptr(Source, source, open_sources)
	{
		SourceRecord record = {source->fingerprint, source->id};
		uint32		length = source_record_length(source);

		place = put(place, &length, sizeof(length));
		*place++ = RECORD_SOURCE;
		place = put(place, &record, sizeof(record));
		place = put(place, source->description.data, source->description.len);
	}
	put(place, records.data, whole_length);
}

static void
remove_records(int length)
{
	records.len -= length;
	memmove(records.data, records.data + length, records.len);
	whole_length = 0;
}

/* Hands the open batch to the pool, waiting for room. */
void
batcher_submit(void)
{
	bool		has_to_wait;

	if (whole_length == 0)
		return;
	open_batch.length = source_records_length(open_sources) + whole_length;
	open_batch.offset = progress_await_space(open_batch.length);
	copy_open_batch(pool_buffer() + open_batch.offset);

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	has_to_wait = open_batch.after.through >= pool->schedule.oldest;
	for (int i = 0; i < open_batch.after.count; i++)
		has_to_wait |= open_batch.after.named[i] >= pool->schedule.oldest;
	schedule_add(&pool->schedule, &open_batch);
	pool_wake_for_work();
	LWLockRelease(&pool->lock);

	if (has_to_wait)
		apply_count(DEPENDENCY_WAITS, 1);
	remove_records(whole_length);
	memset(&open_batch, 0, sizeof(Batch));
	list_free(open_sources);
	open_sources = NIL;
	table_trees_forgive();
}

/* Returns once every whole transaction has committed. */
void
batcher_drain(void)
{
	if (pool == NULL)
		return;
	batcher_submit();
	progress_await_empty();
}

/* Core gets the transaction so far, and must be given the rest. */
void
batcher_apply_partial(ApplyCounter cause)
{
	batcher_drain();
	apply_count(cause, 1);
	records_apply(records.data, records.len);
	remove_records(records.len);
}

static void
survey_change(Survey *survey, StringInfo message, uint64 serial_number)
{
	Source	   *source = source_of_change(message);

	if (source == NULL)
	{
		survey->serial_cause = SERIAL_SCHEMA;
		return;
	}
	if (source->last_used != serial_number)
		survey->sources = lappend(survey->sources, source);
	source->last_used = serial_number;

	if (!source_is_classified(source))
		survey->needs_classifying = true;
	else if (source->barrier)
		survey->serial_cause = SERIAL_BARRIER;
	else
	{
		if (survey->access_count + 2 > access_capacity)
		{
			access_capacity *= 2;
			accesses = repalloc_array(accesses, Access, access_capacity);
		}
		MemoryContextSwitchTo(ApplyMessageContext);
		survey->access_count += source_accesses(source, message, accesses + survey->access_count);
		MemoryContextSwitchTo(survey_memory);
		MemoryContextReset(ApplyMessageContext);

		/* Out of order, a later insert could block an earlier one for ever. */
		survey->must_keep_order |= source->tree->traits.has_other_unique;
	}
}

static Survey
survey_transaction(void)
{
	static uint64 serial_number = 0;
	Survey		survey = {.serial_cause = NOT_SERIAL};
	StringInfoData run;
	StringInfoData message;

	MemoryContextReset(survey_memory);
	MemoryContextSwitchTo(survey_memory);
	serial_number++;
	initReadOnlyStringInfo(&run, records.data + whole_length, records.len - whole_length);
	while (survey.serial_cause == NOT_SERIAL && record_next(&run, &message))
	{
		LogicalRepMsgType type = (unsigned char) message.data[0];

		if (type == LOGICAL_REP_MSG_BEGIN)
		{
			message.cursor = 1;
			survey.final_lsn = pq_getmsgint64(&message);
		}
		else if (type == LOGICAL_REP_MSG_ORIGIN)
		{
			message.cursor = Min(message.len, 1 + sizeof(XLogRecPtr));
			survey.origin_hash = hash_bytes((unsigned char *) message.data + message.cursor, message.len - message.cursor);
		}
		else if (type != LOGICAL_REP_MSG_COMMIT)
			survey_change(&survey, &message, serial_number);
	}
	MemoryContextSwitchTo(ApplyMessageContext);
	return survey;
}

/* Keys made before and after cannot be compared, so none may be in flight. */
static void
classify(const List *sources)
{
	batcher_drain();
	StartTransactionCommand();
	foreach_ptr(Source, source, sources)
	{
		if (!source_is_classified(source))
			source_classify(source);
	}
	CommitTransactionCommand();
}

static void
keep_tracker_small(void)
{
	if (tracker_rows(tracker) < 2 * rows_after_sweep + TRACKER_SWEEP_ROWS)
		return;
	if (rows_after_sweep > TRACKER_MAX_ROWS / 2)
		batcher_drain();
	rows_after_sweep = tracker_forget(tracker, pool->schedule.oldest);
}

static void
add_to_open_batch(const Survey *survey, const LogicalRepCommitData *commit)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	for (int i = 0; i < survey->access_count; i++)
		tracker_note(tracker, &accesses[i], pool->schedule.next, &open_batch.after);
	open_sources = list_concat_unique_ptr(open_sources, survey->sources);
	MemoryContextSwitchTo(caller);

	if (open_batch.transactions++ == 0)
		open_batch.first_commit = commit->commit_lsn;
	open_batch.remote_end = commit->end_lsn;
	open_batch.commit_time = commit->committime;
	open_batch.in_order |= survey->must_keep_order || !OidIsValid(pool->gap_table);
	open_origin_hash = survey->origin_hash;
	whole_length = records.len;
}

/* Takes the COMMIT that makes the buffered transaction whole. */
void
batcher_commit(StringInfo message)
{
	StringInfoData body = *message;
	LogicalRepCommitData commit;
	Survey		survey;

	pq_getmsgbyte(&body);
	logicalrep_read_commit(&body, &commit);
	append_record(message);

	survey = survey_transaction();
	if (survey.needs_classifying && survey.serial_cause == NOT_SERIAL)
	{
		classify(survey.sources);
		survey = survey_transaction();
	}
	if (survey.serial_cause == NOT_SERIAL && (survey.needs_classifying || survey.final_lsn != commit.commit_lsn))
		survey.serial_cause = SERIAL_SCHEMA;
	if (survey.serial_cause == NOT_SERIAL && source_records_length(survey.sources) > largest_transaction())
		survey.serial_cause = SERIAL_OVERSIZED;
	if (survey.serial_cause != NOT_SERIAL)
	{
		batcher_apply_partial(survey.serial_cause);
		return;
	}

	if (survey.origin_hash != open_origin_hash || records.len > BATCH_BYTES ||
		records.len + source_records_length(open_sources) > largest_transaction())
		batcher_submit();
	add_to_open_batch(&survey, &commit);

	/* Merged transactions would share one commit timestamp. */
	if (open_batch.transactions >= apply_batch_size || track_commit_timestamp)
		batcher_submit();
	keep_tracker_small();
}
