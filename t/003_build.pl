# The build stops with its cause on bad input, and trusts nothing half-made.
use strict;
use warnings FATAL => 'all';

use Cwd;
use File::Path qw(make_path rmtree);
use PostgreSQL::Test::Utils;
use Test::More;

my $project = getcwd;

# Not tmpfs, which may not allow programs.
my $work = "$ENV{REAL_DISK_DIR}/build";
make_path("$work/mocks");
my ($pinned) = run_command([qw(tools/fetch.sh postgresql)]);
local $ENV{BUILD_DIR} = "$work/build";
delete $ENV{PG_TARBALL};

sub mock
{
	my ($program, $script) = @_;
	unlink "$work/mocks/$program";
	append_to_file("$work/mocks/$program", "#!/bin/sh\n$script\n");
	chmod 0755, "$work/mocks/$program";
	return;
}

sub source_fails_like
{
	my ($pattern, $name) = @_;
	local $ENV{PATH} = "$work/mocks:$ENV{PATH}";
	command_fails_like([qw(tools/source.sh apply)], $pattern, $name);
	is(join(' ', glob "$work/build/{postgres*,downloads/*,source.*}"),
		'', "$name leaves nothing");
	return;
}

# A source tree of one file, for a patch of one line.
sub tiny_tarball
{
	my ($name, $version, $line) = @_;
	make_path("$work/$name");
	append_to_file("$work/$name/configure", "PACKAGE_VERSION='$version'\n$line\n");
	system_or_bail('tar', '-C', $work, '-cf', "$work/$name.tar", $name);
	return "$work/$name.tar";
}

subtest 'downloads' => sub {
	mock('apt-get', 'exit 100');
	mock('curl', 'echo "no route to host" >&2; exit 7');
	source_fails_like(qr/no route to host.*could not download.*PG_TARBALL/s,
		'a failed download');
	mock('curl', 'while [ "$1" != --output ]; do shift; done; echo junk >"$2"');
	source_fails_like(qr/wrong checksum/, 'a damaged download');

	local $ENV{PATH} = "$work/mocks:$ENV{PATH}";
	local $ENV{BUILD_DIR} = "$work/fetching";
	my @fetch = qw(tools/fetch.sh postgresql);
	mock('apt-get', 'case "$*" in indextargets*) echo file:/mirror ;; *--tar-only*) echo newer >postgresql-18_18.99.orig.tar.bz2 ;; esac');
	mock('curl', 'exit 7');
	my ($stand_in, $warning) = run_command(\@fetch);
	like($warning, qr/could not be had.*18\.99.*untested/, "Debian's other release is the last resort");

	unlink $stand_in or die "could not remove $stand_in: $!";
	mock('curl', qq{while [ "\$1" != --output ]; do shift; done; cp '$pinned' "\$2"});
	like((run_command(\@fetch))[0], qr{/postgresql-18-18\.\d+\.tar\z}, 'the pinned one comes first, and is named by its version')
	  if $pinned =~ m{/postgresql-18-[\d.]+\.tar\z};
};

subtest 'named tarballs' => sub {
	my ($version) = slurp_file('tools/fetch.sh') =~ /package=postgresql-18 .*version=(\S+)/;
	append_to_file("$work/$_", 'junk') for "postgresql-$version.tar.bz2", 'junk.tar';
	my @cases = (
		[ "$work/absent.tar", qr/absent\.tar, which is not a file/ ],
		[ "$work/postgresql-$version.tar.bz2", qr/does not have the checksum/ ],
		[ "$work/junk.tar", qr/could not unpack/ ],
		[ tiny_tarball('old', '17.2', ''), qr/not the source of PostgreSQL 18/ ],
		[   tiny_tarball('moved', '18.99', ''),
			qr/untested.*core_hooks\.patch does not apply/s
		]);
	for my $case (@cases)
	{
		local $ENV{PG_TARBALL} = $case->[0];
		source_fails_like($case->[1], $case->[0] =~ s{.*/}{}r);
	}
};

subtest 'the patch and the work tree' => sub {
	make_path("$work/copy/extension");
	system_or_bail('cp', '-r', qw(Makefile tools), "$work/copy");
	system_or_bail('cp', 'extension/pg_headway.control', 'extension/mirrors.txt', "$work/copy/extension");
	my $patch = "$work/copy/core_hooks.patch";
	my $edited = "$work/build/postgres/configure";
	my @apply = ("$work/copy/tools/source.sh", 'apply');
	my @save = ('make', '-s', '-C', "$work/copy", 'patch');
	my @git = ('git', '-C', "$work/build/postgres");
	my $commit = 'From ' . '0' x 40 . " Mon Sep 17 00:00:00 2001\nFrom: The pg_headway project <pg_headway\@localhost>\n"
	  . "Subject: %s\n\nWhy.\n---\n--- a/configure\n+++ b/configure\n";
	append_to_file($patch,
			sprintf($commit, 'Add a hook') . "@@ -1,2 +1,3 @@\n PACKAGE_VERSION='18.99'\n+a_hook\n last\n"
		  . sprintf($commit, 'Add more') . "@@ -2,2 +2,3 @@\n a_hook\n last\n+more\n");
	my $changes = sub { join ' ', slurp_file($patch) =~ /^(?|Subject: \[PATCH (\S+)\]|([-+]\w.*))/mg };

	local $ENV{PG_TARBALL} = tiny_tarball('fuzzy', '18.99', 'other');
	command_fails_like(\@apply, qr/does not apply/, 'fuzz is refused');
	local $ENV{PG_TARBALL} = tiny_tarball('exact', '18.99', 'last');
	command_ok(\@apply, 'the next run starts afresh');

	string_replace_file($edited, 'PACKAGE', "call a_hook\nPACKAGE");
	command_fails_like(\@save, qr/say which commit.*INTO=/, "an edit's commit is not guessed");
	command_fails_like([ @save, 'INTO=3' ], qr/from 1 to 2/, 'a commit that does not exist is refused');
	command_ok([ @save, 'INTO=01' ], 'an edit is saved into a chosen commit');
	is($changes->(), '1/2 +call a_hook +a_hook 2/2 +more', 'where it then is');

	append_to_file("$work/build/postgres/added", "new\n");
	system_or_bail(@git, qw(add added));
	system_or_bail(@git, qw(commit -qm), 'Add a file');
	string_replace_file($patch, '\+more', '+changed');
	command_fails_like(\@save, qr/has changed since it was applied/, 'a branch does not overwrite a new patch');
	command_ok(\@apply, 'which goes below the commits that are not saved');
	command_ok(\@save, 'and those are saved then');
	is($changes->(), '1/3 +call a_hook +a_hook 2/3 +changed 3/3 +new', 'with both changes');

	my ($saved_tree, $saved_patch) = map { slurp_file($_) } $edited, $patch;
	rmtree("$work/build/postgres");
	command_ok($_, 'the new series applies, and is saved') for \@apply, \@save;
	is(slurp_file($edited), $saved_tree, 'it gives the edited tree');
	is(slurp_file($patch), $saved_patch, 'and the same patch again');

	append_to_file($edited, "unsaved\n");
	string_replace_file($patch, '\+changed', '+changed by another');
	command_fails_like(\@apply, qr/has edits of its own/, 'a new patch does not overwrite edits');
	like(slurp_file($edited), qr/unsaved/, 'which are still there');
	system_or_bail(@git, qw(checkout -q .));

	# The series builds in the end, but not at its fourth commit.
	make_path("$work/build/obj-series/tree");
	append_to_file("$work/build/obj-series/tree/GNUmakefile", "world-bin:\n\t! grep broken added\n");
	command_ok(\@apply, 'the branch is up to date again');
	command_ok(["$work/copy/tools/check_series.sh"], 'a series whose commits all build passes');
	append_to_file("$work/build/postgres/added", "broken\n");
	system_or_bail(@git, qw(commit -qam Break));
	system_or_bail(@git, qw(revert --no-edit HEAD));
	command_fails_like(["$work/copy/tools/check_series.sh"], qr/Building commit 4, Break failed/, 'one broken commit fails it');
};

subtest 'a server to be like' => sub {
	my @make = ('make', '-s', 'server', "PREFIX=$work/server");
	my %cases = (
		absent => qr/could not run .*absent.*set LIKE=/,
		mocks => qr/could not run .*mocks.*set LIKE=/,
		'mocks/old' => qr/PostgreSQL 17\.2, and pg_headway needs 18/,
		'mocks/meson' => qr/records no options.*CONFIGURE_FLAGS=/,
		'mocks/postgres' => qr/is not pg_config/);
	mock('old', 'echo PostgreSQL 17.2');
	mock('meson', '[ "$1" = --configure ] || echo PostgreSQL 18.6');
	mock('postgres', '[ "$1" = --version ] && echo "postgres (PostgreSQL) 18.6"');
	command_fails_like([ @make, "LIKE=$work/$_" ], $cases{$_}, "LIKE=$_") for sort keys %cases;
	ok(!-e "$work/server", 'nothing was begun');
};

subtest 'Debian packages' => sub {
	local $ENV{PATH} = "$work/mocks:$ENV{PATH}";
	mock('apt-get', 'echo "E: Unable to find a source package" >&2; exit 100');
	mock('dpkg-query', 'echo install ok installed');
	mock('apt-cache', 'true');
	command_fails_like([qw(make -s deb)], qr/apt knows no postgresql-18.*add a repository/, 'without the package');
	mock('apt-cache', 'echo postgresql-18');
	command_fails_like([qw(make -s deb)], qr/Unable to find.*gives the source package.*use make server/s, 'without its source');
};

subtest 'a container image' => sub {
	# Only what the script needs is on the path, so none of this machine's builders.
	make_path("$work/few");
	symlink((run_command([ 'which', $_ ]))[0], "$work/few/$_") for qw(bash dirname getconf make mkdir sed tail);
	local $ENV{PATH} = "$work/mocks:$work/few";
	command_fails_like([qw(make -s image)], qr/needs a builder.*install podman, buildah or docker/, 'without a builder');
	command_fails_like([qw(make -s image BUILDER=absent)], qr/absent, which is not installed/, 'without the one that is named');
	mock('docker', 'echo "no daemon" >&2; exit 1');
	command_fails_like([qw(make -s image)], qr/no daemon.*start its engine/s, 'with a client that has no engine');
	mock('docker', 'printf "%s|" "$@"');
	like((run_command([ qw(make -s image), 'BASE=a b;c', 'IMAGE=mine' ]))[0], qr/\|--tag\|mine\|--build-arg\|BASE=a b;c\|/, 'names reach the builder as typed');
};

subtest 'mirrored code' => sub {
	command_ok([ 'tools/mirrors.pl', 'check', $ENV{PATCHED_TREE} ], 'the sums are those of the patched source');

	# The next minor release, as far as the check and PGXS look at it.
	my $next = "$work/next";
	my $worker = "$next/src/backend/replication/logical/worker.c";
	make_path($next, "$work/objects");
	system_or_bail('rsync', '-rR', (map { "$ENV{PATCHED_TREE}/./$_" } qw(configure src/backend src/include src/common src/bin/pg_basebackup)),
		'--exclude=*.po', $next);
	string_replace_file("$next/configure", "PACKAGE_VERSION='18\\.\\d+'", "PACKAGE_VERSION='18.99'");
	my @make = ('make', '-s', '-C', "$work/objects", '-f', "$project/Makefile", 'VERSION=18.99', 'extension/pg_headway.o');

	command_fails_like(\@make, qr/not the source of PostgreSQL 18\.99.*PG_SOURCE=/, "a build needs the server's own source");
	push @make, "PG_SOURCE=$next";
	string_replace_file($worker, 'Quick return if we are skipping', 'Another comment');
	command_ok(\@make, 'and passes if the logic is the same');
	string_replace_file($worker, 'logicalrep_rel_open\(relid, RowExclusiveLock', 'logicalrep_rel_open(relid, ExclusiveLock');
	command_fails_like(\@make, qr/take core's steps for a change.*\tapply_handle_insert in .*mirrors\.pl record/s, 'but not if it differs');
};

subtest 'PGXS' => sub {
	make_path("$work/vpath");
	my @make = ('make', '-s', '-C', "$work/vpath", '-f', "$project/Makefile");
	command_fails_like(
		[ @make, "PG_CONFIG=$ENV{STOCK_PREFIX}/bin/pg_config" ],
		qr/not built with core_hooks\.patch.*make server/,
		'building on a stock server');
	command_fails_like([ @make, 'PG_CONFIG=absent' ],
		qr/could not run "absent"/, 'building without a server');
	command_fails_like([ @make, 'check' ], qr/use "make test"/,
		'make check, which would test nothing');

	command_ok([ @make, 'install', 'COPT=-O0', "DESTDIR=$work/staged" ],
		'installing with VPATH and DESTDIR');
	my ($files) = run_command([ 'find', "$work/staged", '-type', 'f', '-printf', '%f\n' ]);
	like($files, qr/^$_$/m, "installs $_")
	  for 'pg_headway.so', 'pg_headway.control', 'pg_headway--[\d.]+\.sql';
};

done_testing();
