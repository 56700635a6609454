/*
 * records.c
 *		Writes and reads runs of records.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "records.h"
#include "utils/memutils.h"

/* Adds a message of that type to the run. */
void
record_append(StringInfo run, char type, const char *body, int body_length)
{
	uint32		length = 1 + body_length;
	char	   *place;

	enlargeStringInfo(run, (int) (sizeof(length) + length));
	place = run->data + run->len;
	memcpy(place, &length, sizeof(length));
	place[sizeof(length)] = type;
	memcpy(place + sizeof(length) + 1, body, body_length);
	run->len += (int) (sizeof(length) + length);
}

/* Hands a message to core, exactly as if it had just arrived. */
void
record_dispatch(StringInfoData message)
{
	CHECK_FOR_INTERRUPTS();
	MemoryContextSwitchTo(ApplyMessageContext);
	apply_dispatch(&message);
	MemoryContextSwitchTo(ApplyMessageContext);
	MemoryContextReset(ApplyMessageContext);
}

/* Takes apart a row change whose cursor is at the relation's id. */
void
change_read_body(LogicalRepMsgType type, StringInfoData message, RowChange *change)
{
	change->type = type;
	change->has_old = false;
	if (type == LOGICAL_REP_MSG_INSERT)
		change->relation = logicalrep_read_insert(&message, &change->row);
	else if (type == LOGICAL_REP_MSG_UPDATE)
		change->relation = logicalrep_read_update(&message, &change->has_old, &change->old, &change->row);
	else
		change->relation = logicalrep_read_delete(&message, &change->row);
}

/* The same, with the cursor at its type. */
void
change_read(StringInfoData message, RowChange *change)
{
	LogicalRepMsgType type = pq_getmsgbyte(&message);

	change_read_body(type, message, change);
}

/*
 * Describes the transaction that begins at the run's cursor, and passes it.
 * Returns false, and leaves the cursor, if the run holds no whole one.
 */
bool
transaction_next(StringInfo run, Transaction *transaction)
{
	StringInfoData rest = *run;
	StringInfoData message;
	XLogRecPtr	announced_commit = InvalidXLogRecPtr;

	transaction->changes = 0;
	transaction->origin = 0;
	while (record_next(&rest, &message))
	{
		LogicalRepMsgType type = message_type(&message);

		message.cursor = 1;
		if (is_row_change(type))
			transaction->changes++;
		else if (type == LOGICAL_REP_MSG_BEGIN)
			announced_commit = pq_getmsgint64(&message);
		else if (type == LOGICAL_REP_MSG_ORIGIN)
		{
			pq_getmsgint64(&message);
			transaction->origin = hash_bytes((unsigned char *) message.data + message.cursor, message.len - message.cursor);
		}
		else if (type == LOGICAL_REP_MSG_COMMIT)
		{
			logicalrep_read_commit(&message, &transaction->commit);
			transaction->malformed = transaction->commit.commit_lsn != announced_commit;
			initReadOnlyStringInfo(&transaction->commit_message, message.data, message.len);
			initReadOnlyStringInfo(&transaction->records, run->data + run->cursor, rest.cursor - run->cursor);
			run->cursor = rest.cursor;
			return true;
		}
	}
	return false;
}
