# "make image" puts the hooked server into a base image that has stock PostgreSQL,
# and leaves the rest of that image as it is.  tools/debian/root.sh makes the bases' files.
use strict;
use warnings FATAL => 'all';

use Cwd;
use IPC::Run;
use JSON::PP;
use Test::More;

my $roots = $ENV{DEBIAN_ROOTS} or BAIL_OUT('run this through "tools/test.sh debian"');

sub try_command
{
	my @command = @_;
	my $output;
	my $succeeded = IPC::Run::run(\@command, '<' => '/dev/null', '>&' => \$output);
	chomp $output;
	return ($succeeded, $output);
}

sub buildah
{
	my @arguments = @_;
	IPC::Run::run([ 'buildah', @arguments ], '>' => \my $output) or die "buildah @arguments failed\n";
	chomp $output;
	return $output;
}

# The images stay in a store of their own, of a kind that any file system can hold.
mkdir "$roots/images";
local $ENV{CONTAINERS_STORAGE_CONF} = "$roots/images/storage.conf";
local $ENV{BUILDAH_ISOLATION} = 'chroot';
local $ENV{TMPDIR} = "$roots/images";
open my $file, '>', $ENV{CONTAINERS_STORAGE_CONF} or die "could not write storage.conf: $!";
print {$file} qq{[storage]\ndriver = "vfs"\ngraphroot = "$roots/images/store"\nrunroot = "$roots/images/run"\n};
close $file or die "could not write storage.conf: $!";

sub make_base
{
	my ($name, $root, @configuration) = @_;
	my $container = buildah(qw(from scratch));

	# "buildah add" would give every file to root.
	system(qw(cp -a), "$root/.", buildah('mount', $container)) == 0 or die "could not copy $root\n";
	buildah(qw(config --env PATH=/usr/sbin:/usr/bin), @configuration, $container);
	buildah(qw(commit --quiet --rm), $container, "localhost/$name");
	return "BASE=localhost/$name";
}

# The build finds the server's objects where "make deb" has just left them.
sub make_image
{
	my @variables = @_;
	return try_command(qw(make -s image BUILDER=buildah IMAGE=localhost/hooked),
		"IMAGE_FLAGS=--pull-never --volume $roots/builder/pg_headway/build:/pg_headway/build", @variables);
}

sub is_refused
{
	my ($variable, $cause, $name) = @_;
	my ($built, $output) = make_image($variable);
	ok(!$built, "$name is refused");
	like($output, $cause, 'with the cause and the cure');
	unlike($output, qr/apt-get/, 'before anything is installed');
	return;
}

is_refused(make_base('bare', "$roots/bare"), qr/^pg_headway: localhost\/bare has no PostgreSQL 18.*set BASE=/m, 'a base without PostgreSQL');

# Like the official image, the base has compressed lists for apt but none at hand,
# takes no documents, and has a sample configuration of its own.
my $sample = '/usr/share/postgresql/18/postgresql.conf.sample';
system('chroot', "$roots/tester", 'sh', '-ec', <<"END") == 0 or die "could not prepare the base\n";
echo 'Acquire::GzipIndexes "true";' >/etc/apt/apt.conf.d/50compressed
echo 'path-exclude /usr/share/doc/*' >/etc/dpkg/dpkg.cfg.d/slim
apt-get clean; rm -r /var/lib/apt/lists/*
dpkg-divert --quiet --add --rename $sample
{ cat $sample.distrib; echo '# of the base'; } >$sample
END
my $base = make_base('stock', "$roots/tester", qw(--user postgres --cmd start --env PG_MAJOR=18 --port 5432 --stop-signal SIGINT),
	'--entrypoint', '["pg_ctlcluster", "18", "main"]');
is_refused($base, qr/^pg_headway: .* runs as user \d+.*set BASE_USER=\d+/m, 'a change of user');

my ($built, $output) = make_image($base, 'BASE_USER=postgres');
ok($built, 'the image is built') or BAIL_OUT($output);

my ($stock, $hooked) = map { decode_json(buildah(qw(inspect --type image), "localhost/$_"))->{OCIv1}{config} } qw(stock hooked);
is_deeply($hooked, $stock, 'with the entry point, user and settings of its base');

my $container = buildah(qw(from --pull-never localhost/hooked));
my ($passed, $report) = try_command(qw(buildah run --user root --env THROWAWAY_ROOT=1 --workingdir /mnt --volume),
	getcwd() . ':/mnt:ro', $container, qw(-- prove --verbose -It/lib t/debian/in_image.pl ::), @{ $hooked->{Entrypoint} }, @{ $hooked->{Cmd} });
ok($passed, 'every feature works in a container') or diag $report;
note $report;

done_testing();
