#!/usr/bin/env bash
# Builds and tests the packages of "make deb", and the image of "make image", on a
# debootstrap of a Debian suite that has PostgreSQL 18: root.sh [build|packages|image]
#
# The root that builds is kept in build/debian.  The root that tests starts bare
# each time, so that a missing dependency shows.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/../common.sh"

[[ ${1:-} =~ ^(build|packages|image|)$ ]] || die "usage: $0 [build|packages|image]"
"$ROOT/tools/packages.sh" debootstrap
is_root || exec sudo --preserve-env=BUILD_DIR,JOBS "$0" "$@"

roots=$BUILD_DIR/debian
mkdir -p "$roots"

# inside ROOT COMMAND...: the command's mounts and processes end with it.
inside() {
	local root=$1
	shift
	unshare --mount --ipc --pid --fork --kill-child --mount-proc="$root/proc" chroot "$root" \
		env -i PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 DEBIAN_FRONTEND=noninteractive "JOBS=$JOBS" \
		sh -c 'mount -t tmpfs tmpfs /dev/shm && "$@"' - "$@"
}

# An older debootstrap has no script for a new suite, and sid's serves them all.
bootstrap() {
	rm -rf "$roots/partial"
	debootstrap --variant=minbase --include=make,perl,mount "$POSTGRESQL_SUITE" "$roots/partial" "$(debian_mirror)" sid &&
		mv "$roots/partial" "$roots/bare"
}

# The root reaches the mirror as this machine does.
share_network_settings() {
	cp /etc/hosts /etc/resolv.conf "$1/etc"
	apt-config dump Acquire::http Acquire::https Acquire::Check-Date Acquire::Check-Valid-Until \
		>"$1/etc/apt/apt.conf.d/50host"
}

[ -d "$roots/bare" ] || logged "$BUILD_DIR/logs/debootstrap.log" "Bootstrapping Debian $POSTGRESQL_SUITE" bootstrap
if [ ! -d "$roots/builder" ]; then
	rsync -aH --delete "$roots/bare/" "$roots/partial/"
	mv "$roots/partial" "$roots/builder"
fi

share_network_settings "$roots/builder"
rsync -a --delete --exclude={/build,/debs,/.git} "$ROOT/" "$roots/builder/pg_headway/"
inside "$roots/builder" apt-get update -qq
inside "$roots/builder" make -s -C /pg_headway deb
[ "${1:-}" != build ] || exit 0

new_tester() {
	rsync -aH --delete "$roots/bare/" "$roots/tester/"
	share_network_settings "$roots/tester"
	rsync -a --exclude=/build "$roots/builder/pg_headway" "$roots/tester/"
}

in_tester() {
	inside "$roots/tester" env -C /pg_headway THROWAWAY_ROOT=1 PERL5LIB=t/lib "$@"
}

test_packages() {
	new_tester
	in_tester prove --timer --verbose t/debian/packages.pl
}

# buildah runs outside the roots, and its mounts and processes end with the test.
test_image() {
	new_tester
	in_tester perl -MHeadway::Debian -e 'set_up_stock(); shell("pg_ctlcluster 18 main stop")'
	rm -rf "$roots/tester/pg_headway" "$roots/images"
	env -C "$ROOT" "DEBIAN_ROOTS=$roots" unshare --mount --ipc --pid --fork --kill-child --mount-proc \
		prove --timer --verbose t/debian/image.pl
}

for part in ${1:-packages image}; do
	"test_$part"
done
rm -rf "$roots"/{tester,images}
