/*
 * records.h
 *		The form in which the publisher's messages wait to be applied.
 *
 * A record is a length followed by a message.  A run of records is read
 * through a StringInfo, whose cursor is at the next one.
 */
#ifndef PARALLEL_APPLY_RECORDS_H
#define PARALLEL_APPLY_RECORDS_H

#include "../parallel_apply.h"

/* One whole transaction in a run of records. */
typedef struct Transaction
{
	StringInfoData records;		/* from its BEGIN to its COMMIT */
	StringInfoData commit_message;
	LogicalRepCommitData commit;
	int			changes;
	uint32		origin;			/* a hash of its origin's name, or 0 */
	bool		malformed;		/* core will raise an error for it */
} Transaction;

/* An INSERT, UPDATE or DELETE, taken apart. */
typedef struct RowChange
{
	LogicalRepMsgType type;
	LogicalRepRelId relation;
	LogicalRepTupleData row;	/* the new one, or the one to delete */
	bool		has_old;		/* an update has sent the old key */
	LogicalRepTupleData old;
} RowChange;

static inline bool
is_row_change(LogicalRepMsgType type)
{
	return type == LOGICAL_REP_MSG_INSERT || type == LOGICAL_REP_MSG_UPDATE || type == LOGICAL_REP_MSG_DELETE;
}

/* Returns the type of the message at the cursor. */
static inline LogicalRepMsgType
message_type(const StringInfoData *message)
{
	return (unsigned char) message->data[message->cursor];
}

/* Points message at the run's next record, and passes it.  False at the end. */
static inline bool
record_next(StringInfo run, StringInfo message)
{
	uint32		length;

	if (run->cursor >= run->len)
		return false;
	memcpy(&length, run->data + run->cursor, sizeof(length));
	initReadOnlyStringInfo(message, run->data + run->cursor + sizeof(length), (int) length);
	run->cursor += (int) (sizeof(length) + length);
	return true;
}

extern void record_append(StringInfo run, char type, const char *body, int body_length);
extern void record_dispatch(StringInfoData message);
extern void change_read_body(LogicalRepMsgType type, StringInfoData message, RowChange *change);
extern void change_read(StringInfoData message, RowChange *change);
extern bool transaction_next(StringInfo run, Transaction *transaction);

#endif							/* PARALLEL_APPLY_RECORDS_H */
