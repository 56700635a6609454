# The storage fault run: seeded power cuts under DDL on every kind of index, on
# primaries, on standbys at their defaults, on standbys that have just been
# promoted, and during recovery, with backups, snapshots, rewinds, stopped starts
# and changes of mode between them.  A stock standby that never loses power is the oracle.
#
# CLUSTER_BUILD=0.1.0 or 0.2.0 plays the rounds on that release, with double writes set on its
# standbys and no backups from them, which it refuses.  It goes on after a fault.
use strict;
use warnings FATAL => 'all';

use Headway::Churn;
use Headway::DoubleWriter;
use Headway::Files;
use Headway::Ledger;
use Headway::Rewind;
use Headway::Releases;
use Headway::Seeds;
use Test::More;
use Time::HiRes ();

my %small = (
	shared_buffers => '2MB',
	'pg_headway.double_write_buffers' => '512kB',
	'pg_headway.double_write_log_size' => '2MB',
	'pg_headway.allow_unprotected_standbys' => 'on',
	max_wal_size => '128MB',
	wal_keep_size => '128MB',
	wal_skip_threshold => '64kB',
	max_prepared_transactions => 2,
	allow_in_place_tablespaces => 'on',
	wal_log_hints => 'on',
	max_standby_streaming_delay => -1,
	jit => 'off');
my (%happened, $hints_are_logged);
my $released = ($ENV{CLUSTER_BUILD} // '') =~ /^\d/;
my %build = $released ? (install_path => release_prefix($ENV{CLUSTER_BUILD}), preload => 1) : ();

# Leaves a standby at its default mode, unless the run is to show what double writes prevent.
# It logs hint bits even if its primary does not.
sub as_standby
{
	my ($cluster, $node) = @_;
	$node->configure(wal_log_hints => 'on');
	$node->configure('pg_headway.torn_page_protection' => $cluster->{mode} eq 'off' || $released ? $cluster->{mode} : 'full_pages');
	return $cluster->{standby} = $node;
}

sub new_cluster
{
	my ($name, %settings) = @_;
	my $primary = Headway::DoubleWriter->launch($name, new => \%build, %small, %settings);
	my $cluster = {
		mode => $settings{'pg_headway.torn_page_protection'} // 'double_writes',
		primary => $primary,
		ledger => Headway::Ledger->new($primary, accounts => 5_000),
		churn => Headway::Churn->new($primary)
	};
	create_rewind_role($primary);
	$primary->query('CHECKPOINT');
	return $cluster if $settings{wal_level};

	as_standby($cluster, $primary->new_standby("${name}_standby", disk => { power_cuts => 1 }, %build))->start;
	$cluster->{oracle} = $primary->new_standby("${name}_oracle", stock => 1);
	$cluster->{oracle}->configure(shared_buffers => '32MB', fsync => 'off');
	$cluster->{oracle}->start;
	return $cluster;
}

sub discard
{
	my ($cluster) = @_;
	$_->kill_all, $_->clean_node for grep { defined } @$cluster{qw(oracle standby primary)};
	return;
}

sub start_load
{
	my ($cluster, $seed, %options) = @_;
	$cluster->{ledger}->start($cluster->{primary}, clients => 1);
	$cluster->{churn}->start($cluster->{primary}, $seed, %options);
	$cluster->{ledger}->wait_for_commits(5 + int rand 60);
	return;
}

sub stop_load
{
	my ($cluster) = @_;
	$cluster->{ledger}->stop;
	my $errors = $cluster->{churn}->stop;
	die "the load failed: $errors\n" if $errors;
	return;
}

sub must_start
{
	my ($node) = @_;
	my $refusal = $node->refusal;
	die $node->name . " does not start: $refusal\n" if $refusal;
	return;
}

# Waits for a standby, unless it dies.
sub must_follow
{
	my ($standby, $primary) = @_;
	my $lsn = $primary->lsn('flush');
	Headway::Wait::wait_for(
		$standby->name . " to reach $lsn",
		sub {
			die $standby->name . " has died\n" unless -e $standby->data_dir . '/postmaster.pid';
			return ($standby->psql('postgres', "SELECT pg_last_wal_replay_lsn() >= '$lsn'"))[1] eq 't';
		});
	return;
}

# Unless hints are logged, stock protects no page of a free space map.  If a new one loses
# its header, commands that copy the file fail, on stock too.  So empty such pages.
sub empty_torn_free_space
{
	my ($node) = @_;
	return if $hints_are_logged;
	for my $path (glob join ' ', map { $node->data_dir . "/$_/*_fsm" } qw(base/* pg_tblspc/*/*/*))
	{
		my @pages = unpack '(a8192)*', PostgreSQL::Test::Utils::slurp_file($path);
		overwrite($path, 8192 * $_, "\0" x 8192) for grep { $pages[$_] =~ /\A\0{24}.*[^\0]/s } 0 .. $#pages;
	}
	return;
}

# Cuts the power of the nodes at one instant: a random write or sync of the first.
sub cut_at_random
{
	my ($seed, @nodes) = @_;
	my @moment = rand() < 0.7 ? (on => 'write', skip => int rand 400) : (on => 'sync', skip => int rand 30);
	$nodes[0]->inject_fault(path => '*', action => 'cut', @moment);
	$nodes[0]->wait_for_fault;
	$_->power_off for @nodes;
	$_->power_cut(seed => $seed, loss => (20, 50, 100)[ rand 3 ]) for @nodes;
	empty_torn_free_space($_) for @nodes;
	$happened{cuts} += @nodes;
	return;
}

# Cuts the power again in the first writes of recovery, which always makes these few.
sub cut_during_recovery
{
	my ($seed, $node) = @_;
	$node->inject_fault(path => '*', on => 'write', action => 'cut', skip => int rand 4);
	my $start = $node->start_in_background;
	$node->wait_for_fault;
	$node->power_cut(seed => $seed);
	$start->finish;
	empty_torn_free_space($node);
	$happened{$_}++ for 'cuts', 'cuts during recovery';
	return;
}

# Stops a start, cleanly or not, at some point of its way.
sub stop_during_start
{
	my ($node) = @_;
	my $pid_file = $node->data_dir . '/postmaster.pid';
	$node->start_in_background->finish;
	Headway::Wait::wait_for('the postmaster', sub { -s $pid_file && PostgreSQL::Test::Utils::slurp_file($pid_file) =~ /^(starting|standby|ready)/m });
	Time::HiRes::sleep(rand 0.1);
	PostgreSQL::Test::Utils::system_log(qw(pg_ctl stop -s -D), $node->data_dir, '-m', rand() < 0.7 ? 'fast' : 'immediate');
	$happened{'stopped starts'}++;
	return;
}

# Takes a primary that has been cut back to that state of its data volume, after it has written more WAL.
sub return_to_snapshot
{
	my ($cluster, $seed) = @_;
	my $node = $cluster->{primary};
	my ($data, $snapshot) = ($node->data_dir, $node->basedir . '/snapshot');
	PostgreSQL::Test::Utils::system_or_bail(qw(rsync -a --exclude=/pg_wal), "$data/", $snapshot);
	must_start($node);
	$cluster->{churn}->settle($node);
	start_load($cluster, $seed + 3);
	$node->query('CHECKPOINT') if rand() < 0.5;
	$node->power_cut(loss => 0);
	stop_load($cluster);
	PostgreSQL::Test::Utils::system_or_bail(qw(rsync -a --delete --ignore-times --exclude=/pg_wal), "$snapshot/", $data);
	File::Path::rmtree($snapshot);
	$happened{snapshots}++;
	return;
}

# Perhaps changes the mode, cuts every node under load, and starts them again.
sub cut_all
{
	my ($cluster, $seed, %options) = @_;
	my @nodes = grep { defined } @$cluster{qw(primary standby)};

	start_load($cluster, $seed, %options);
	$cluster->{churn}->finish_databases if rand() < 0.6;
	if ($cluster->{mode} ne 'off' && rand() < 0.25)
	{
		$nodes[0]->protect_by($_) for (qw(full_pages double_writes full_pages))[ 0 .. rand 3 ];

		# At wal_level = minimal, stock's images miss pages that were written without WAL
		# but bear a recent LSN; t/README.md has the cases.  So cut only under double writes.
		if (!$cluster->{standby})
		{
			$nodes[0]->protect_by('double_writes');
			$nodes[0]->query('CHECKPOINT');
		}
		$happened{'changes of mode'}++;
	}
	$nodes[-1]->query('CHECKPOINT') if rand() < 0.4;
	cut_at_random($seed, rand() < 0.5 ? @nodes : reverse @nodes);
	stop_load($cluster);

	$nodes[0]->configure('pg_headway.torn_page_protection' => $cluster->{mode});

	# A small log is trimmed all the time, and one at its default never.
	$_->configure('pg_headway.double_write_log_size' => rand() < 0.4 ? '1MB' : '128MB') for @nodes;
	return_to_snapshot($cluster, $seed) if $cluster->{standby} && !$options{databases} && $seed % 4 == 3;
	cut_during_recovery($seed, $nodes[0]) if rand() < 0.3;
	stop_during_start($nodes[ rand @nodes ]) if rand() < 0.3;
	must_start($_) for @nodes;
	return;
}

# Replaces the standby with a backup taken from it under load.
sub restore_standby
{
	my ($cluster, $seed) = @_;
	my $old = $cluster->{standby};
	start_load($cluster, $seed);

	# As on stock, a cut can leave torn files of unfinished transactions behind.
	$old->backup('backup', backup_options => ['--no-verify-checksums']);
	my $new = Headway::DoubleWriter->new("restored_$seed", disk => { power_cuts => 1 });
	$new->init_from_backup($old, 'backup');
	stop_load($cluster);
	$old->stop('immediate');
	$old->clean_node;

	follow($new, $cluster->{primary});
	must_start(as_standby($cluster, $new));
	$happened{backups}++;
	return;
}

# Promotes the standby and cuts its power at once, then rewinds the old primary under load.
sub fail_over
{
	my ($cluster, $seed) = @_;
	my ($old, $new, $oracle, $churn) = @$cluster{qw(primary standby oracle churn)};
	must_follow($_, $old) for $new, $oracle;
	follow($oracle, $new);
	$oracle->reload;
	$oracle->wait_until('SELECT sender_port = ' . $new->port . ' FROM pg_stat_wal_receiver');
	$new->configure('pg_headway.torn_page_protection' => $cluster->{mode});
	$new->reload;
	$new->promote;

	$churn->start($old, $seed);
	cut_at_random($seed, $old);
	$churn->stop;

	$cluster->{primary} = $new;
	start_load($cluster, $seed + 1);
	$new->query('CHECKPOINT') if rand() < 0.3;
	cut_at_random($seed, $new);
	stop_load($cluster);
	must_start($new);
	$churn->settle($new);

	start_load($cluster, $seed + 2);
	my ($succeeded, $output) = rewind($old, $new);
	stop_load($cluster);
	die "pg_rewind failed: $output\n" unless $succeeded;
	$old->settle_disk;
	must_start(as_standby($cluster, $old));
	$happened{rewinds}++;
	return;
}

# Dies unless every node has whole pages, every acknowledged commit, and the oracle's rows.
sub check
{
	my ($cluster) = @_;
	my ($primary, $standby, $oracle, $ledger, $churn) = @$cluster{qw(primary standby oracle ledger churn)};
	my @nodes = grep { defined } $primary, $standby;

	$churn->settle($primary);
	$ledger->wait_until_settled($primary);
	must_follow($_, $primary) for grep { defined } $standby, $oracle;
	my $expected = $churn->contents($oracle // $primary);
	for my $node (@nodes)
	{
		my $problems = $ledger->problems($node) . $churn->problems($node);
		die $node->name . ": $problems\n" if $problems;
		my $found = $churn->contents($node);
		die $node->name . " has\n$found\nand the oracle\n$expected\n" if $found ne $expected;

		my ($restored, $skipped) = split /\|/,
		  $node->query("SELECT pages_restored, to_jsonb(d) -> 'records_skipped' FROM headway.double_writes d");
		$happened{'pages restored'} += $restored;
		$happened{'records skipped'} += $skipped || 0;
	}
	return;
}

# Runs one seed, and returns what went wrong.
sub problems_of_round
{
	my ($cluster, $seed) = @_;
	srand $seed;
	my $databases = $seed % 6 == 2;
	eval {
		restore_standby($cluster, $seed), check($cluster) if $cluster->{standby} && $seed % 25 == 4 && !$released;
		fail_over($cluster, $seed), check($cluster) if $cluster->{standby} && $seed % 15 == 6;
		cut_all($cluster, $seed, databases => $databases);
		check($cluster);
		$cluster->{churn}->drop_copies($cluster->{primary}) if $databases;
		1;
	} or return $@;
	return '';
}

# Of each five seeds, the kind that runs it.
my @kinds = (
	[ 'checksums', [ 1, 4 ] ],
	[ 'no_checksums', [2], init => { no_data_checksums => 1 }, 'pg_headway.double_write_compression' => 'off' ],
	[ 'no_hints', [3], init => { no_data_checksums => 1 }, wal_log_hints => 'off' ],
	[ 'minimal', [0], wal_level => 'minimal', max_wal_senders => 0 ]);

for my $kind (@kinds)
{
	my ($name, $remainders, @settings) = @$kind;
	my ($cluster, $age);
	$hints_are_logged = $name ne 'no_hints';
	for my $seed (seeds(14, 460))
	{
		next unless grep { $seed % 5 == $_ } @$remainders;

		# The ledger, the catalogs and the orphans of crashes only grow.
		if ($age++ % 40 == 0)
		{
			discard($cluster) if $cluster;
			$cluster = new_cluster("${name}_$seed", @settings);
		}
		next if is(problems_of_round($cluster, $seed), '', "$name: all is whole after round $seed");
		die "stopping at the first damage; SEEDS=$seed repeats the round" unless $released;
		$age = 0;
	}
	discard($cluster) if $cluster;
}
diag join ', ', map { "$happened{$_} $_" } sort keys %happened;
cmp_ok($happened{$_}, '>', 0, "there were $_") for 'pages restored', 'records skipped';

$hints_are_logged = 1;
my $control = new_cluster('unprotected', wal_level => 'replica', 'pg_headway.torn_page_protection' => 'off');
my $damage = '';
$damage ||= problems_of_round($control, 6 * $_ + 1) for 1 .. 20;
like($damage, qr/invalid page|checksum|PANIC/, 'in mode "off" the same cuts corrupt the data');

done_testing();
