/*
 * output.h
 *		When a logical walsender sends, and when it wakes.
 */
#ifndef DECODING_OUTPUT_H
#define DECODING_OUTPUT_H

#include "replication/output_hooks.h"

/* batches.c */
extern bool batch_decoded_output;
extern bool batch_gather(LogicalDecodingContext *ctx);
extern bool batch_decode_on(TimestampTz polled);
extern void batch_send(void);
extern void batch_stop_timer(void);

/* naps.c */
extern void naps_init(void);
extern long nap_if_quiet(long timeout);
extern void naps_note_record(XLogRecPtr end, XLogReaderState *replayed);

#endif							/* DECODING_OUTPUT_H */
