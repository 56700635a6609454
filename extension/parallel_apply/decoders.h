/*
 * decoders.h
 *		Whether anybody may decode the WAL that apply writes.
 */
#ifndef PARALLEL_APPLY_DECODERS_H
#define PARALLEL_APPLY_DECODERS_H

typedef enum Decoder
{
	DECODER_NONE,
	DECODER_SLOT,				/* a logical slot in that database */
	DECODER_STANDBY,			/* which may have one */
	DECODER_ARCHIVE,			/* which may feed such a standby */
} Decoder;

extern void decoders_init(void);
extern Decoder possible_decoder(Oid database);

#endif							/* PARALLEL_APPLY_DECODERS_H */
