/*
 * status_rows.h
 *		The rows of headway.status for the settings of decoding.
 */
#ifndef DECODING_STATUS_ROWS_H
#define DECODING_STATUS_ROWS_H

extern void decoding_status_init(void);

#endif							/* DECODING_STATUS_ROWS_H */
