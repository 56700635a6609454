# The build stops with its cause on bad input, and trusts nothing half-made.
use strict;
use warnings FATAL => 'all';

use Cwd;
use File::Path qw(make_path);
use PostgreSQL::Test::Utils;
use Test::More;

my $project = getcwd;

# Not tmpfs, which may not allow programs.
my $work = "$ENV{REAL_DISK_DIR}/build";
make_path("$work/mocks");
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
};

subtest 'named tarballs' => sub {
	append_to_file("$work/$_", 'junk') for qw(postgresql-18.6.tar.bz2 junk.tar);
	my @cases = (
		[ "$work/absent.tar", qr/absent\.tar, which is not a file/ ],
		[ "$work/postgresql-18.6.tar.bz2", qr/does not have the checksum/ ],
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
	make_path("$work/copy");
	system_or_bail('cp', '-r', 'tools', "$work/copy");
	my $patch = "$work/copy/core_hooks.patch";
	my $edited = "$work/build/postgres/configure";
	my @source = ("$work/copy/tools/source.sh");
	append_to_file($patch,
		"A header\n\n--- a/configure\n+++ b/configure\n@@ -1,2 +1,3 @@\n"
		  . " PACKAGE_VERSION='18.99'\n+hook\n last\n");
	local $ENV{PG_TARBALL} = tiny_tarball('fuzzy', '18.99', 'other');
	command_fails_like([ @source, 'apply' ], qr/does not apply/, 'fuzz is refused');

	local $ENV{PG_TARBALL} = tiny_tarball('exact', '18.99', 'last');
	command_ok([ @source, 'apply' ], 'the next run starts afresh');
	append_to_file($edited, "edit\n");
	command_ok([ @source, 'save' ], 'an edit is saved');
	like(slurp_file($patch), qr/\AA header\n.*^\+hook\n last\n\+edit\n\z/ms,
		'below the header');

	append_to_file($edited, "unsaved\n");
	string_replace_file($patch, '\+hook', '+other hook');
	command_fails_like([ @source, 'apply' ], qr/has edits of its own/,
		'a new patch does not overwrite edits');
	like(slurp_file($edited), qr/unsaved/, 'which are still there');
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
