# One round of the cluster fault run: load, mishaps, the end of the primary, and
# one of an operator's ways back to a whole cluster.  The seed draws each of them.
#
# Stock must survive every round.  So one standby, the steady one, stays in reach
# of the primary while commits wait for it, and mishaps strike only the other.
package Headway::FaultRun::Round;

use strict;
use warnings FATAL => 'all';

use Headway::FaultRun::Cluster;
use Headway::Wait;
use List::Util qw(max shuffle);
use Time::HiRes qw(sleep);

sub new
{
	my ($class, $cluster, $seed) = @_;
	srand $seed;
	my ($steady, $unlucky) = shuffle $cluster->standbys;
	return bless { cluster => $cluster, seed => $seed, steady => $steady, unlucky => $unlucky, story => [], early_bytes => 0, farthest => 0 }, $class;
}

# What has happened so far, as phrases.
sub story
{
	my ($self) = @_;
	return @{ $self->{story} };
}

# Draws one of the named steps, notes it in the story, and takes it.
sub _take_one_of
{
	my ($self, $steps, @arguments) = @_;
	my $name = one_of(sort keys %$steps);
	$self->_tell($name);
	return $steps->{$name}->($self, $self->{cluster}, @arguments);
}

sub _tell
{
	my ($self, $event) = @_;
	push @{ $self->{story} }, $event;
	print "### Round $self->{seed}: $event\n";
	return;
}

sub _cut_power
{
	my ($self, $server) = @_;
	$server->power_cut(seed => $self->{seed}, loss => one_of(0, 50, 100, 100));
	return;
}

my %mishaps = (
	'a standby reconnects' => sub {
		my ($self, $cluster) = @_;
		$cluster->primary->query(
			"SELECT pg_terminate_backend(pid) FROM pg_stat_replication WHERE application_name = '" . one_of($cluster->standbys)->name . "'");
	},
	'a link is lost' => sub {
		my ($self, $cluster) = @_;
		$cluster->link_to($self->{unlucky})->cut;
	},
	'a standby cascades from the other' => sub {
		my ($self, $cluster) = @_;
		$cluster->follow($self->{unlucky}, $self->{steady});
		$self->{cascades} = 1;
	},
	"a standby's disk stalls" => sub {
		my ($self) = @_;
		$self->{unlucky}->inject_fault(path => 'pg_wal/0*', on => one_of(qw(write sync)), action => 'stall');
	},
	"a standby's WAL disk is full" => sub {
		my ($self, $cluster) = @_;
		$self->{unlucky}->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
		$cluster->primary->query('SELECT pg_switch_wal()');
	},
	'a standby loses power' => sub {
		my ($self, $cluster) = @_;
		$self->_cut_power($self->{unlucky});
		$cluster->start($self->{unlucky});
	},
	'the subscriber loses power' => sub {
		my ($self, $cluster) = @_;
		$self->_cut_power($cluster->subscriber);
		$cluster->subscriber->start;
	},
	'the consumer peeks and advances' => sub {
		my ($self, $cluster) = @_;
		$cluster->consume;
	},
	'a checkpoint and a restartpoint' => sub {
		my ($self, $cluster) = @_;
		$_->query('CHECKPOINT') for $cluster->primary, $self->{steady};
	},
	'the segment nearly ends' => sub {
		my ($self, $cluster) = @_;
		my $room = SEGMENT - $cluster->primary->position('pg_current_wal_insert_lsn()') % SEGMENT;
		my $length = max(0, int($room - rand 100_000));
		$cluster->primary->query("SELECT pg_logical_emit_message(false, 'filler', repeat('x', $length))");
	},
	'early send is switched' => sub {
		my ($self, $cluster) = @_;
		my $node = one_of($cluster->primary, $cluster->standbys);
		$node->change('pg_headway.early_send' => $node->setting('pg_headway.early_send') eq 'on' ? 'off' : 'on');
	});

# Starts the ledger's clients.  Slow syncs on the primary let its standbys get ahead.
sub _load
{
	my ($self, $commits, $mishaps) = @_;
	my $cluster = $self->{cluster};
	$cluster->primary->set_disk(power_cuts => 1, sync_ms => 1 + rand 4);
	$cluster->ledger->start($cluster->primary, clients => 2 + int rand 4);
	$cluster->ledger->wait_for_commits($commits);
	for (1 .. $mishaps)
	{
		$self->_take_one_of(\%mishaps);
		$cluster->ledger->wait_for_commits(1 + int rand 15);
	}
	$self->{early_bytes} += $cluster->primary->counter('wal_senders', 'early_bytes') unless $cluster->is_stock;
	return;
}

# Holds up the primary's WAL, and returns once nothing more reaches the standbys.
# The pause decides only how much they have, never the verdict.
sub _stall
{
	my ($self, $skip, @statements) = @_;
	my $cluster = $self->{cluster};
	$cluster->primary->inject_fault(path => 'pg_wal/0*', on => $skip ? 'sync' : one_of(qw(write sync)), action => 'stall', skip => $skip);
	$self->{client} = $cluster->primary->start_statements(@statements, "SELECT pg_logical_emit_message(false, '', '', true)") if @statements;
	$cluster->primary->wait_for_fault;
	my ($before, $now) = (-1, 0);
	while ($before != $now)
	{
		sleep 0.03;
		($before, $now) = ($now, $self->{steady}->position('pg_last_wal_receive_lsn()'));
	}
	return;
}

# How far the primary has flushed.  A flush that spans segments syncs each as it
# ends and offers it to the archiver, but moves the pointer only after the last.
sub _flushed
{
	my ($self, $primary) = @_;
	my $flushed = $primary->position('pg_current_wal_flush_lsn()');
	for (my $segment = int($flushed / SEGMENT);; $segment++)
	{
		my $status = sprintf '%s/pg_wal/archive_status/%s%016X', $primary->data_dir, $self->{timeline}, $segment;
		last unless -e "$status.ready" || -e "$status.done";
		$flushed = ($segment + 1) * SEGMENT;
	}
	return $flushed;
}

# Cuts the primary's power, and notes how far its WAL had got.
sub _cut_primary
{
	my ($self, %options) = @_;
	my $primary = $self->{cluster}->primary;

	# A vacuum may have emptied the session's caches, which it could not fill without power.
	$primary->position('pg_current_wal_insert_lsn()') if $options{stalled};
	$primary->power_off;
	$self->{inserted} = $primary->position('pg_current_wal_insert_lsn()');
	$self->{flushed} = $self->_flushed($primary);

	$self->{farthest} = max($self->{farthest}, $self->{inserted});

	# Otherwise a flush might have been ending as the power went.
	$self->{flushed_is_exact} = $options{stalled};
	$self->_cut_power($primary);
	return;
}

# The primary's last WAL is that of these statements, and it never flushes it.
# Up to $skip syncs pass first, for a record that spans segments.
sub _die_during
{
	my ($skip, @statements) = @_;
	return sub {
		my ($self, $cluster, $targets) = @_;
		$cluster->ledger->stop;
		$cluster->ledger->wait_until_settled($cluster->primary);
		$cluster->primary->query($_) for 'INSERT INTO scratch VALUES (1)', 'CHECKPOINT';

		# These name the first commit among the statements.
		@$targets{qw(time xid)} = split /\|/, $cluster->primary->query('SELECT now(), pg_snapshot_xmax(pg_current_snapshot())') if $targets;
		$self->_stall($skip && 1 + int rand $skip, @statements);
		$self->_cut_primary(stalled => 1);
	};
}

my %ends = (
	'the primary loses power' => sub {
		my ($self, $cluster) = @_;
		$cluster->primary->inject_fault(path => 'pg_wal/*', on => one_of(qw(write sync)), action => 'cut', skip => int rand 5);
		$cluster->primary->wait_for_fault;
		$self->_cut_primary;
	},
	'the primary stalls under load' => sub {
		my ($self) = @_;
		$self->_stall(0);
		$self->_cut_primary(stalled => 1);
	},
	'the consumer polls while the links are lost' => sub {
		my ($self, $cluster) = @_;
		$cluster->link_to($_)->cut for $cluster->standbys;
		$cluster->primary->query("INSERT INTO scratch VALUES (5)");
		$cluster->consume;
		$self->_cut_primary;
	},
	'commits return after the links are lost' => sub {
		my ($self, $cluster) = @_;
		$self->_stall(0);
		$cluster->link_to($_)->cut for $cluster->standbys;
		my $stalled_at = $cluster->primary->position('pg_current_wal_flush_lsn()');
		$cluster->primary->clear_faults;
		$cluster->primary->wait_until("SELECT pg_current_wal_flush_lsn() - '0/0' > $stalled_at", 'flush');

		# Lets the clients hear of the commits that a standby has acknowledged.
		sleep 0.05;
		$self->_cut_primary;
	},
	'the primary dies in a segment switch' => _die_during(0, 'SELECT pg_switch_wal()'),
	'the primary dies in a checkpoint' => _die_during(0, 'CHECKPOINT'),
	'the primary dies in a vacuum' => _die_during(0, 'DELETE FROM scratch', 'VACUUM (TRUNCATE off) scratch'),
	'the primary dies in a long record' => _die_during(3, "SELECT pg_logical_emit_message(false, 'long', repeat('x', 4500000))"),
	'the primary dies after a restore point' => sub {
		my ($self, $cluster) = @_;
		my %targets = (name => "point $self->{seed}");
		_die_during(0, "SELECT pg_create_restore_point('$targets{name}')", 'INSERT INTO scratch VALUES (4)')->($self, $cluster, \%targets);
		$self->{targets} = \%targets;
	},
	"the primary's WAL disk fills" => sub {
		my ($self, $cluster) = @_;
		my $primary = $cluster->primary;
		my $end = $primary->position('pg_current_wal_insert_lsn()');
		$primary->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
		while ($end)
		{
			$self->{farthest} = max($self->{farthest}, $end + SEGMENT);
			$end = eval { $primary->position("pg_logical_emit_message(false, 'filler', repeat('x', 300000), true)") };
		}
		wait_for('the primary to give up', sub { !$primary->is_alive });
		$self->_cut_power($primary);
	},
	'the primary stops cleanly' => sub {
		my ($self, $cluster) = @_;

		# The stop waits for every standby that is connected.
		$self->{unlucky}->clear_faults;
		$cluster->link_to($self->{unlucky})->mend;
		$cluster->primary->stop('fast', timeout => $PostgreSQL::Test::Utils::timeout_default);
		$self->_cut_power($cluster->primary);
	});

my %bad_starts = (
	"a standby's start is stopped" => sub {
		my ($self, $cluster, $node) = @_;
		my $restore = $node->setting('restore_command');
		my $asked = $node->basedir . '/asked';
		unlink $asked;
		$node->change(restore_command => "touch $asked; sleep 60");
		my $start = $node->start_in_background;
		wait_for('restore_command', sub { -e $asked });
		$node->run(qw(pg_ctl stop -m fast -D), $node->data_dir);
		$start->finish;
		$node->change(restore_command => $restore);
	},
	"a standby's start fails" => sub {
		my ($self, $cluster, $node) = @_;
		eval { $cluster->start($node, recovery_target_timeline => 999); 1 } and die $node->name . " starts for a timeline that does not exist\n";
		$node->change(recovery_target_timeline => 'latest');
	},
	"a standby's start loses power" => sub {
		my ($self, $cluster, $node) = @_;
		$node->inject_fault(path => 'pg_wal*', on => 'sync', action => 'cut', skip => int rand 8);
		my $start = $node->start_in_background;
		wait_for('the cut, or the start', sub { $node->faults_fired || ($node->run(qw(pg_isready -q -d), $node->connstr('postgres')))[0] });
		$self->_cut_power($node);
		$start->finish;
	});

# Ends the primary, and perhaps restarts standbys while it is down.
sub _end_primary
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	delete @$self{qw(inserted flushed flushed_is_exact targets)};
	$self->{timeline} = $cluster->primary->timeline;

	# A session's first use of these may write, which never ends once the power is off.
	$cluster->primary->position("pg_current_wal_${_}_lsn()") for qw(insert flush);
	$self->_take_one_of(\%ends);
	$cluster->ledger->stop;
	(delete $self->{client})->finish if $self->{client};

	for my $standby ($cluster->standbys)
	{
		if (chance(0.3))
		{
			$self->_tell('a standby restarts after a power cut');
			$self->_cut_power($standby);
			$cluster->start($standby);
		}
		elsif (chance(0.1))
		{
			$self->_tell('a standby restarts cleanly');
			$standby->clear_faults;
			$standby->stop;
			$cluster->start($standby);
		}
		elsif (chance(0.2))
		{
			$self->_cut_power($standby);
			$self->_take_one_of(\%bad_starts, $standby);
			$cluster->start($standby);
		}
		$standby->clear_faults if $standby == $self->{unlucky};
	}

	for my $standby ($cluster->standbys)
	{
		$standby->wait_until_starved unless $self->{cascades} && $standby == $self->{unlucky};
		next unless $self->{flushed_is_exact};
		my $replayed = $standby->position('pg_last_wal_replay_lsn()');
		die $standby->name . " replayed up to $replayed, and the primary had flushed $self->{flushed}\n" if $replayed > $self->{flushed};
		$self->_tell('a standby has WAL that the primary never flushed')
		  if $standby->position('pg_last_wal_receive_lsn()') > $self->{flushed};
	}
	return;
}

# Whether the dead primary's WAL ends in the segment of this position, with that
# many bytes to spare.  Stock survives some steps only then.
sub _ended_in_segment_of
{
	my ($self, $position, $room) = @_;
	return defined $self->{inserted} && $position % SEGMENT > 0 && int(($self->{inserted} + $room) / SEGMENT) == int($position / SEGMENT);
}

sub _promote
{
	my ($node) = @_;
	my ($succeeded) = $node->run(qw(pg_ctl promote -W -D), $node->data_dir);
	die 'pg_ctl could not promote ' . $node->name . "\n" unless $succeeded;
	return;
}

my %promotions = (
	'pg_ctl promotes' => sub {
		my ($self, $cluster, $node) = @_;
		_promote($node);
	},
	'pg_promote() promotes' => sub {
		my ($self, $cluster, $node) = @_;
		$node->query("SELECT pg_promote(true, $PostgreSQL::Test::Utils::timeout_default - 1)") eq 't'
		  or die 'pg_promote() stalls on ' . $node->name . "\n";
	},
	'a power cut interrupts the promotion' => sub {
		my ($self, $cluster, $node) = @_;
		my $last_history = (glob $node->data_dir . '/pg_wal/*.history')[-1] // '';
		$node->inject_fault(path => '*', on => 'sync', action => 'cut', skip => int rand 12);
		_promote($node);
		$node->wait_for_fault;
		$self->_cut_power($node);
		$node->set_standby_mode;
		$cluster->start($node);
		my @histories = glob $node->data_dir . '/pg_wal/*.history';
		_promote($node);
		$node->wait_until('SELECT NOT pg_is_in_recovery()', 'be promoted');

		# If the first attempt left a timeline, the second renames its only segment.
		# On stock too, a standby that lags can then follow only once that is undone.
		return if !@histories || $histories[-1] eq $last_history;
		link $_, s/\.partial$//r for glob $histories[-1] =~ s/\.history$/*.partial/r;
	});

sub _promote_somehow
{
	my ($self, $node) = @_;
	$self->_take_one_of(\%promotions, $node);
	$node->wait_until('SELECT NOT pg_is_in_recovery()', 'be promoted');
	return;
}

# Returns the standbys, the one that reports more WAL first, and what that reports.
sub _elect
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	if (delete $self->{cascades})
	{
		$cluster->follow($self->{unlucky}, $cluster->primary);
		$self->{unlucky}->wait_until_starved;
	}
	my @votes = sort { $b->[1] <=> $a->[1] } map { [ $_, $_->position($cluster->reported_position) ] } shuffle $cluster->standbys;
	return ($votes[0][0], $votes[1][0], $votes[0][1]);
}

sub _restart_primary
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	my $primary = $cluster->primary;

	# The backup must leave out what the primary has lost.  Under double writes it
	# would need the primary, to turn on page images.
	if (chance(0.2) && $primary->setting('pg_headway.torn_page_protection') eq 'full_pages')
	{
		$self->_tell('a standby is rebuilt from the other');
		$self->_cut_power($self->{unlucky});
		$cluster->rebuild($self->{unlucky}, $self->{steady});
	}

	# In a segment's last quarter stock makes the next one as it starts.
	if (chance(0.5) && $self->_ended_in_segment_of($self->{flushed}, SEGMENT * 0.3))
	{
		$self->_tell('the primary restarts on a full WAL disk');
		my $current = sprintf '%016X', $self->{flushed} / SEGMENT;
		unlink grep { m{/[0-9A-F]{8}([0-9A-F]{16})$} && $1 gt $current } glob $primary->data_dir . '/pg_wal/*';
		$primary->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
		$cluster->start($primary);
		$primary->clear_faults;
	}
	elsif (chance(0.3))
	{
		$self->_tell('the primary restarts as a standby');
		$primary->set_standby_mode;
		$cluster->start($primary, primary_conninfo => '');
		$self->_promote_somehow($primary);
	}
	else
	{
		$self->_tell('the primary restarts');
		$cluster->start($primary);
	}
	return;
}

# The deposed primary runs for a moment.  No standby can reach it.
sub _let_deposed_primary_run
{
	my ($self, $deposed) = @_;
	my $cluster = $self->{cluster};
	$self->_tell('the deposed primary runs again');
	$cluster->start($deposed);
	my $segment = $deposed->query("SELECT pg_walfile_name('0/0'::pg_lsn + $self->{inserted})");
	$cluster->wait_for_archiver($deposed);
	die $deposed->name . " archived $segment by merely starting\n" if $cluster->has_archived($segment);
	$self->_cut_power($deposed);
	return;
}

# Starts the node with a target at the round's last commit or restore point,
# which its WAL may have or not.  Then takes the target away.
sub _try_target
{
	my ($self, $node) = @_;
	my $cluster = $self->{cluster};
	my $end = $node->position($cluster->reported_position);
	my %targets = (%{ $self->{targets} // {} }, lsn => sprintf '%X/%X', $end >> 32, $end % 2**32);
	my $kind = one_of(sort keys %targets);
	$self->_tell("a recovery target by $kind is set, and removed");
	chance(0.5) ? $node->stop : $self->_cut_power($node);
	$cluster->start($node, "recovery_target_$kind" => $targets{$kind});
	$node->wait_until(
		"SELECT wait_event IN ('RecoveryRetrieveRetryInterval', 'RecoveryPause') FROM pg_stat_activity WHERE backend_type = 'startup'",
		'reach the target, or run out of WAL');
	die $node->name . " has all WAL, and does not reach its target by $kind\n"
	  if $kind ne 'lsn' && $end >= $self->{inserted} && $node->query('SELECT pg_get_wal_replay_pause_state()') ne 'paused';
	chance(0.5) ? $node->stop : $self->_cut_power($node);
	$node->forget("recovery_target_$kind");
	$cluster->start($node);
	return;
}

# The loser is promoted first, and only its history reaches the winner, as through an archive.
sub _show_foreign_history
{
	my ($self, $winner, $loser) = @_;
	my $cluster = $self->{cluster};
	$self->_tell('the history of a wrong promotion reaches the winner');
	$loser->change(archive_command => '');
	$loser->wait_until("SELECT current_setting('archive_command') = ''");
	_promote($loser);
	$loser->wait_until('SELECT NOT pg_is_in_recovery()', 'be promoted');
	my $history = $loser->timeline . '.history';
	$self->_cut_power($loser);
	$cluster->archive($loser, $history);

	my $restore = $winner->setting('restore_command');
	$winner->change(restore_command => $cluster->restore_command);
	wait_for('the history', sub { -e $winner->data_dir . "/pg_wal/$history" });
	$winner->change(restore_command => $restore);
	return;
}

sub _fail_over
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	my $deposed = $cluster->primary;
	my ($winner, $loser, $position) = $self->_elect;
	my $ends_in_one_segment = $self->_ended_in_segment_of($winner->position('pg_last_wal_replay_lsn()'), 3 * 8192);

	if (chance(0.35))
	{
		$self->_tell('the loser catches up from the winner');
		$cluster->follow($loser, $winner);
		$loser->wait_until('SELECT ' . $cluster->reported_position . " - '0/0' >= $position", 'catch up from ' . $winner->name);
		($winner, $loser) = ($loser, $winner);
	}
	$cluster->link_to($loser)->cut;
	$cluster->link_to($winner)->cut;
	$self->_try_target($winner) if chance($self->{targets} ? 0.8 : 0.15);

	# The loser must lack a whole record, or to follow it would be right.
	my $loser_is_wrong = $loser->position($cluster->reported_position) + 200 < $winner->position($cluster->reported_position)
	  && $ends_in_one_segment
	  && chance(0.6);
	$self->_show_foreign_history($winner, $loser) if $loser_is_wrong;

	# This stays on the timeline, so pg_rewind cannot tell the two histories apart.
	my $without_signal = $ends_in_one_segment && !$loser_is_wrong && chance(0.15);
	if ($without_signal)
	{
		$self->_tell('a start without standby.signal promotes');

		# Crash recovery keeps to the timeline in pg_control, which may be an old one.
		$winner->query('CHECKPOINT');
		chance(0.5) ? $winner->stop : $self->_cut_power($winner);
		unlink $winner->data_dir . '/standby.signal';
		$cluster->start($winner);
	}
	elsif ($loser_is_wrong)
	{
		# On stock too, it could not restart once it has replayed beyond the other's fork.
		_promote($winner);
		$winner->wait_until('SELECT NOT pg_is_in_recovery()', 'be promoted');
	}
	else
	{
		$self->_promote_somehow($winner);
		$self->_let_deposed_primary_run($deposed) if $ends_in_one_segment && chance(0.4);
	}

	$cluster->{primary} = $winner;
	$loser_is_wrong ? $cluster->rebuild($loser) : $cluster->follow($loser, $winner);
	$winner->query('CHECKPOINT') if chance(0.5);
	$cluster->ledger->start($winner, clients => 1) if chance(0.3);
	$self->_tell($without_signal ? 'the deposed primary is rebuilt' : 'the deposed primary is rewound');
	$without_signal ? $cluster->rebuild($deposed) : $cluster->rewind($deposed);
	return;
}

# A standby is promoted by mistake, and rewound from the restarted primary.  It
# does not archive meanwhile, or all would later follow its timeline.
sub _undo_failover
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	my ($mistaken) = $self->_elect;
	$self->_tell('a standby is promoted by mistake');
	$mistaken->change(archive_command => '');
	$mistaken->wait_until("SELECT current_setting('archive_command') = ''");
	$self->_promote_somehow($mistaken);
	$mistaken->query('INSERT INTO scratch VALUES (2)');
	my $timeline = $mistaken->timeline;
	chance(0.5) ? $mistaken->stop : $self->_cut_power($mistaken);

	$cluster->start($cluster->primary);
	$cluster->primary->query('INSERT INTO scratch VALUES (3)');
	$self->_tell('it is rewound from the restarted primary');
	$cluster->rewind($mistaken);

	# Stock's pg_rewind keeps the segment of the fork, and the next promotion takes that timeline's number again.
	unlink glob $mistaken->data_dir . "/pg_wal/$timeline" . '?' x 16;
	return;
}

# Starts again any standby that dies as stock's would, while it follows the primary.
sub _revive_standbys
{
	my ($self) = @_;
	my $cluster = $self->{cluster};
	my $end = $cluster->flush_marker;

	# The unlucky one may cascade from the other, so it comes last.
	for my $standby (sort { ($a == $self->{unlucky}) <=> ($b == $self->{unlucky}) } $cluster->standbys)
	{
		next if eval { $standby->wait_until("SELECT pg_last_wal_replay_lsn() >= '$end'", 'follow ' . $cluster->primary->name); 1 };
		my $fault = $@;
		die $fault unless $standby->excuse_stock_panic;
		$self->_tell('a standby panics as on stock, and restarts');
		$self->_cut_power($standby);
		$cluster->start($standby);
	}
	return;
}

# Leaves a cluster in which no client writes and every standby can catch up.
sub play
{
	my ($self) = @_;
	my $cluster = $self->{cluster};

	# The last round may have left a cascade.
	$cluster->follow($_, $cluster->primary) for $cluster->standbys;

	# pg_rewind reads back to the last checkpoint, whose WAL must still be there.
	$cluster->primary->query('CHECKPOINT');
	$self->_load(5 + int rand 30, int rand 3);
	$self->_end_primary;

	# The unlucky standby then holds WAL of the primary's life before last.
	if (chance(0.25))
	{
		$self->_tell('a standby misses a life of the primary');
		$cluster->link_to($self->{unlucky})->cut;
		$cluster->link_to($self->{steady})->mend;
		$cluster->start($cluster->primary);
		$self->_load(1 + int rand 5, 0);
		$self->_end_primary;
	}

	one_of(\&_restart_primary, \&_restart_primary, \&_undo_failover, (\&_fail_over) x 4)->($self);
	$cluster->link_to($_)->mend for $cluster->standbys;

	# On stock too, a standby that has an unfinished record up to a segment's end
	# follows a new timeline only once that has reached the next segment.
	while ($cluster->primary->position('pg_current_wal_flush_lsn()') <= $self->{farthest} - $self->{farthest} % SEGMENT)
	{
		$cluster->primary->query('SELECT pg_switch_wal()');
		$cluster->flush_marker;
	}
	$self->_revive_standbys;
	$cluster->ledger->stop;
	$cluster->ledger->wait_until_settled($cluster->primary);
	return;
}

1;
