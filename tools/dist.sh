#!/usr/bin/env bash
# Writes the PGXN archive, pg_headway-VERSION.zip: dist.sh VERSION

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

name=pg_headway-$1
"$ROOT/tools/packages.sh" dist

scratch=$(mktemp -d "$BUILD_DIR/dist.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

cd "$ROOT"
if [ -e .git ]; then
	git ls-files -z >"$scratch/files"
	rsync -lpt --from0 --files-from="$scratch/files" . "$scratch/$name/"
else
	rsync -rlpt --exclude-from=.gitignore . "$scratch/$name/"
fi
env -C "$scratch" zip -qrX "$name.zip" "$name"
mv "$scratch/$name.zip" .
say "Wrote $ROOT/$name.zip"
