/*
 * modes.h
 *		The top of double writes, which may call every other part.
 */
#ifndef DOUBLE_WRITE_MODES_H
#define DOUBLE_WRITE_MODES_H

#include "mode_state.h"
#include "storage/writeout_hooks.h"

/* modes.c starts and stops the log and page images. */
extern void modes_init(void);
extern void modes_update(void);
extern bool modes_images_wanted(void);
extern void modes_images_replayed(bool images, XLogRecPtr lsn);
extern void modes_checkpoint_replayed(XLogRecPtr redo);
extern bool modes_protect_replay(int elevel);
extern void modes_checkpointing(XLogRecPtr redo);
extern void modes_checkpointed(void);
extern bool modes_writes_images(void);

/* helpers.c has the background workers. */
extern void helpers_launch(void);

/* optional_images.c decides which changes go without an image. */
extern bool page_changing(const PageChange *change);

/* before_redo.c has what happens before a record or a block is replayed. */
extern bool before_redo(XLogReaderState *record);
extern Buffer read_for_redo(XLogReaderState *record, uint8 block_id, ReadBufferMode mode);

/* views.c has headway.double_writes, the row in headway.status, and SHOW full_page_writes. */
extern void double_write_views_init(void);

#endif							/* DOUBLE_WRITE_MODES_H */
