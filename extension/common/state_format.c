/*
 * state_format.c
 *		Encodes and checks one-sector state files.
 */
#include "postgres.h"

#include "port/pg_crc32c.h"
#include "state_format.h"

/* The same in every version, so that another version is not taken for damage. */
typedef struct StateSector
{
	uint32		magic;
	uint32		version;
	uint64		system_identifier;
	char		payload[STATE_SECTOR_SIZE - 20];
	pg_crc32c	crc;
} StateSector;

StaticAssertDecl(sizeof(StateSector) == STATE_SECTOR_SIZE, "a state file is one sector");

static pg_crc32c
sector_crc(const StateSector *sector)
{
	pg_crc32c	crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, sector, offsetof(StateSector, crc));
	FIN_CRC32C(crc);
	return crc;
}

void
state_encode(const StateKind *kind, uint64 system_identifier,
			 const void *payload, char *sector)
{
	StateSector encoded = {
		.magic = kind->magic,
		.version = kind->version,
		.system_identifier = system_identifier,
	};

	Assert(kind->payload_size <= sizeof(encoded.payload));
	memcpy(encoded.payload, payload, kind->payload_size);
	encoded.crc = sector_crc(&encoded);
	memcpy(sector, &encoded, sizeof(encoded));
}

StateVerdict
state_decode(const StateKind *kind, uint64 system_identifier,
			 const char *sector, size_t length, void *payload)
{
	StateSector decoded;

	if (length != sizeof(decoded))
		return STATE_DAMAGED;
	memcpy(&decoded, sector, sizeof(decoded));
	if (decoded.magic != kind->magic || !EQ_CRC32C(decoded.crc, sector_crc(&decoded)))
		return STATE_DAMAGED;
	if (decoded.system_identifier != system_identifier)
		return STATE_FOREIGN;
	if (decoded.version != kind->version)
		return STATE_OTHER_VERSION;
	memcpy(payload, decoded.payload, kind->payload_size);
	return STATE_VALID;
}

const char *
state_verdict_text(StateVerdict verdict)
{
	static const char *const texts[] = {
		[STATE_VALID] = "is valid",
		[STATE_MISSING] = "is missing",
		[STATE_DAMAGED] = "is damaged",
		[STATE_FOREIGN] = "belongs to another cluster",
		[STATE_OTHER_VERSION] = "has the format of another pg_headway release",
	};

	return texts[verdict];
}
