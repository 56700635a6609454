#!/usr/bin/env bash
# Builds the image of the Containerfile: image.sh VERSION

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

image=${IMAGE:-pg_headway:$1}

if [ -n "${BUILDER:-}" ]; then
	command -v "$BUILDER" >/dev/null || die "BUILDER names $BUILDER, which is not installed; install it, or leave BUILDER= out"
else
	BUILDER=$(command -v podman || command -v buildah || command -v docker) ||
		die "make image needs a builder, and found none; install podman, buildah or docker, as with: apt-get install buildah"
fi

# Docker's client is often installed without an engine.
"$BUILDER" info >"$BUILD_DIR/logs/builder.log" 2>&1 || {
	tail -n 5 "$BUILD_DIR/logs/builder.log" >&2
	die "\"$BUILDER info\" fails, so it cannot build; start its engine, or install buildah and set BUILDER=buildah"
}

read -r -a flags <<<"${IMAGE_FLAGS:-}"
"$BUILDER" build --file "$ROOT/Containerfile" --tag "$image" \
	${BASE:+--build-arg "BASE=$BASE"} ${BASE_USER:+--build-arg "BASE_USER=$BASE_USER"} "${flags[@]}" "$ROOT" ||
	die "the image was not built; the cause is above"
say "Built the image $image"
