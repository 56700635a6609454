# An image that has PostgreSQL 18 from apt, with the packages of "make deb" over
# its own.  Its entry point, settings and extensions stay as they are.

ARG BASE=postgres:18

# The packages are built on the base, so that they fit its libraries.
FROM ${BASE} AS packages
ARG BASE
ARG BASE_USER=root

RUN dpkg-query --status postgresql-18 2>/dev/null | grep -q '^Status: .* ok installed' || { \
		echo "pg_headway: $BASE has no PostgreSQL 18 from apt; set BASE= to an image that has the package postgresql-18, such as postgres:18" >&2; \
		exit 1; }

# A Containerfile cannot ask for the base's user, and must name it to go back to it.
RUN [ "$BASE_USER" = "$(id -u)" ] || [ "$BASE_USER" = "$(id -un)" ] || { \
		echo "pg_headway: $BASE runs as user $(id -u), and so must the new image; set BASE_USER=$(id -u)" >&2; \
		exit 1; }

USER root
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends make perl
COPY . /pg_headway
RUN make -C /pg_headway deb

FROM ${BASE}
ARG BASE_USER=root

USER root
RUN --mount=type=bind,from=packages,source=/pg_headway/debs,target=/mnt \
	echo 'deb [trusted=yes] file:/mnt ./' >/etc/apt/sources.list.d/pg_headway.list && \
	apt-get update && \
	DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --no-remove postgresql-18-headway && \
	apt-get clean && \
	rm -rf /etc/apt/sources.list.d/pg_headway.list /var/lib/apt/lists/*
USER ${BASE_USER}
