#!/usr/bin/env bash
# Writes the psql script that a pgTAP suite starts with, to the named file.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

target=$1
tarball=$("$ROOT/tools/fetch.sh" pgtap)
tar -xOf "$tarball" --wildcards '*/sql/pgtap.sql.in' >"$target.source" ||
	die "$tarball holds no sql/pgtap.sql.in; name a pgTAP tarball with PGTAP_TARBALL="
sed -e '/^-- pgTAP goes here/{r '"$target.source" -e 'd}' "$ROOT/sql/include/pgtap.sql" |
	sed "s/__OS__/$(uname)/; s/__VERSION__/1.3/" >"$target"
rm "$target.source"
