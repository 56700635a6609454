#!/usr/bin/env bash
# Writes pgTAP's install script to the named file, unless it is there already.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

target=$1
[ ! -s "$target" ] || exit 0

tarball=$("$ROOT/tools/fetch.sh" pgtap)
tar -xOf "$tarball" --wildcards '*/sql/pgtap.sql.in' >"$target.partial" ||
	die "$tarball holds no sql/pgtap.sql.in; name a pgTAP tarball with PGTAP_TARBALL="
sed -i "s/__OS__/$(uname)/; s/__VERSION__/1.3/" "$target.partial"
mv "$target.partial" "$target"
