# "make carry" takes a series to another release.  Here both are tiny; t/full/carry.pl
# has the real ones.
use strict;
use warnings FATAL => 'all';

use File::Basename;
use File::Path qw(make_path rmtree);
use PostgreSQL::Test::Utils;
use Test::More;

# Not tmpfs, which may not allow programs.
my $work = "$ENV{REAL_DISK_DIR}/carry";
my $project = "$work/project";
make_path("$project/extension");
system_or_bail(qw(cp -r Makefile META.json tools), $project);
system_or_bail(qw(cp extension/pg_headway.control), "$project/extension");
local $ENV{BUILD_DIR} = "$work/build";

sub write_files
{
	my ($directory, %files) = @_;
	for my $name (keys %files)
	{
		make_path(dirname("$directory/$name"));
		unlink "$directory/$name";
		append_to_file("$directory/$name", $files{$name});
	}
	return;
}

# A C file with a function of each name, whose one line of code is given.
sub functions
{
	my (%code) = @_;
	return join '', map { "void\n$_(void)\n{\n" . "\t;\n" x 4 . "\t$code{$_};\n" . "\t;\n" x 4 . "}\n" } sort keys %code;
}

# Its tests are shell scripts, which "make check" runs.
sub release
{
	my ($version, %changes) = @_;
	my $directory = "$work/postgresql-$version";
	rmtree($directory);
	write_files(
		$directory,
		configure => "#!/bin/sh\nPACKAGE_VERSION='$version'\n",
		Makefile => "world-bin:\n",
		'src/Makefile' => "check:\n\tsh \$(PROVE_TESTS) && echo 'Result: PASS'\n",
		'src/meson.build' => "first\n",
		(map { ("src/$_.c" => functions($_ => 'fault')) } qw(same reworded open untouched guarded)),
		'src/hooked.c' => functions(hooked => 'work', mirrored => 'logic', other => 'work'),
		%changes);
	chmod 0755, "$directory/configure";
	system_or_bail('tar', '-C', $work, '-cf', "$directory.tar", basename($directory));
	return "$directory.tar";
}

sub commit
{
	my ($subject, %files) = @_;
	write_files("$work/build/postgres", %files);
	system_or_bail('git', '-C', "$work/build/postgres", @$_) for [qw(add -A)], [ qw(commit -qm), $subject ];
	return;
}

my @make = ('make', '-s', '-C', $project);
sub checkout { return join '', map { slurp_file("$project/$_") } qw(core_hooks.patch META.json tools/fetch.sh extension/mirrors.txt) }
sub subjects { return join ', ', slurp_file("$project/core_hooks.patch") =~ /^Subject: \[.*?\] (.*)/mg }

my $old = release('18.90');
write_files(
	$project,
	'extension/mirrors.txt' => "release 18.90\n\n# The extension repeats this.\n0 src/hooked.c mirrored\n",
	'core_hooks.patch' => 'From ' . '0' x 40 . " Mon Sep 17 00:00:00 2001\nFrom: A <a\@localhost>\nSubject: Fix same\n\n---\n"
	  . "--- a/src/same.c\n+++ b/src/same.c\n@@ -7,3 +7,3 @@\n \t;\n-\tfault;\n+\tfixed;\n \t;\n");
{
	local $ENV{PG_TARBALL} = $old;
	system_or_bail("$project/tools/source.sh", 'apply');
	for my $name (qw(reworded open untouched guarded))
	{
		# The tests of the last two pass even without their fixes.
		commit(
			"Fix $name",
			"src/$name.c" => functions($name => 'fixed'),
			"src/t/$name.pl" => $name =~ /untouched|guarded/ ? "true\n" : "! grep fault $name.c\n",
			'src/meson.build' => slurp_file("$work/build/postgres/src/meson.build") . "$name\n");
	}
	commit('Add a hook', 'src/hooked.c' => functions(hooked => 'hook', mirrored => 'logic', other => 'work'));
	system_or_bail(@make, 'patch');

	my $before = checkout();
	append_to_file("$work/junk.tar", 'junk');
	for (
		[ '', qr/name the other release's source/ ], [ "$work/absent.tar", qr/absent\.tar, which is not a file/ ],
		[ "$work/junk.tar", qr/could not unpack/ ], [ release('19.1'), qr/not the source of PostgreSQL 18.*TO=/ ],
		[ $old, qr/made for PostgreSQL 18\.90 already/ ])
	{
		command_fails_like([ @make, 'carry', "TO=$_->[0]" ], $_->[1], 'TO=' . $_->[0] =~ s{.*/}{}r);
	}
	is(checkout(), $before, 'bad input changes nothing');
}

my %fixed = (
	'src/meson.build' => "first\ntheirs\n",
	'src/same.c' => functions(same => 'fixed'),
	'src/reworded.c' => functions(reworded => 'mended'),
	map { ("src/$_.c" => functions($_ => 'fault') =~ s/\{\n/{\n\tunrelated;\n/r) } qw(open guarded));

subtest 'a release with two of the fixes' => sub {
	local $ENV{PG_TARBALL} = $old;
	my ($report, $progress) = run_command([ @make, 'carry', 'TO=' . release('18.91', %fixed) ]);
	is(subjects(), 'Test only: Fix reworded, Fix open, Fix untouched, Fix guarded, Add a hook', 'they are left out, and a test stays') or diag $progress;
	like($report, qr/left out.*commit 1, "Fix same".*commit 2, "Fix reworded"\n.*src\/reworded\.c\n\nFunctions/s, 'the report names them');
	like($report, qr/^open in src\/open\.c$/m, 'and a function that both change');
	unlike($report, qr/untouched|hooked/, 'and nothing else');

	delete $ENV{PG_TARBALL};
	command_ok([ "$project/tools/source.sh", 'apply' ], 'the next build takes that release');
	is(slurp_file("$work/build/postgres/src/reworded.c"), $fixed{'src/reworded.c'}, 'with its own fix');
	like(slurp_file("$work/build/postgres/src/open.c"), qr/unrelated.*fixed/s, 'and ours where it has none');
	is(slurp_file("$work/build/postgres/src/meson.build"), "first\ntheirs\nreworded\nopen\nuntouched\nguarded\n", 'and the tests of both');
	ok(checkout() =~ qr/">= 18\.91\.0, < 18\.92\.0".*version=18\.91\n.*^release 18\.91$/ms, 'which every file names');
};

subtest 'a release that conflicts' => sub {
	my $before = checkout();
	my $tree = "$work/build/carry/series";
	my %code = (mirrored => 'other_logic', other => 'work');
	my @carry = (@make, 'carry', 'TO=' . release('18.92', %fixed, 'src/hooked.c' => functions(hooked => 'other_work', %code)));
	my $conflict = qr/commit 5, "Add a hook" conflicts with PostgreSQL 18\.92 in:\nsrc\/hooked\.c\nResolve/;
	command_fails_like(\@carry, $conflict, 'the commit and the file are named');
	system_or_bail('git', '-C', $tree, qw(add -A));
	command_fails_like(\@carry, $conflict, 'and again while the markers are there');
	is(checkout(), $before, 'the checkout is unchanged');

	write_files($tree, 'src/hooked.c' => functions(hooked => 'other_work, hook', %code));
	system_or_bail('git', '-C', $tree, qw(add -A));
	command_like(\@carry, qr/\nhooked in src\/hooked\.c\n.*repeats this\.\n\tmirrored in/s, 'the same command goes on, and names mirrored code');
	like(slurp_file("$project/core_hooks.patch"), qr/^-\tother_work;\n\+\tother_work, hook;/m, 'the resolution is in the patch');
	command_fails([ "$project/tools/mirrors.pl", 'check', $tree ], 'the change of mirrored code is not recorded unread');
};

done_testing();
