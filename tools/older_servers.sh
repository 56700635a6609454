#!/usr/bin/env bash
# Installs conda-forge's builds of older PostgreSQL releases, which the tests use
# as publishers, into build/postgresql-VERSION.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

for version in 15 17 17.2; do
	prefix=$BUILD_DIR/postgresql-$version
	[ -x "$prefix/bin/postgres" ] ||
		logged "$BUILD_DIR/logs/postgresql-$version.log" "Installing PostgreSQL $version with micromamba" \
			micromamba create --yes --prefix "$prefix" --channel conda-forge "postgresql=$version"
done
