# Early send: commits that wait for a synchronous standby.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use Headway::Relay;
use PostgreSQL::Test::Utils ();

sub early_setup ($run, %options)
{
	my $primary = $run->{primary} = $run->node('primary');
	$primary->init(allows_streaming => 1);
	$primary->configure(shared_buffers => '512MB', min_wal_size => '1GB', max_wal_size => '4GB', wal_keep_size => '64MB', autovacuum => 'off');
	$primary->configure(wal_buffers => $options{wal_buffers}) if $options{wal_buffers};
	$primary->start;
	$primary->create_extension;
	$primary->query('CREATE TABLE t (client int, filler text); ALTER TABLE t ALTER filler SET STORAGE PLAIN');
	$primary->backup('backup');

	$run->{relay} = Headway::Relay->new($primary, delay_ms => $options{delay_ms}) if $options{delay_ms};
	for my $name (map { "standby$_" } 1 .. $options{standbys} // 1)
	{
		my $standby = $run->node($name);
		$standby->init_from_backup($primary, 'backup', has_streaming => 1);
		$standby->configure(shared_buffers => '128MB');
		$standby->configure(primary_conninfo => $run->{relay}->connstr . " application_name=$name") if $run->{relay};
		$standby->start;
		push $run->{standbys}->@*, $standby;
	}
	$primary->set(synchronous_standby_names => 'standby1') unless $options{standbys};

	$run->{script} = PostgreSQL::Test::Utils::tempdir() . '/insert.sql';
	PostgreSQL::Test::Utils::append_to_file($run->{script},
		$options{kilobytes}
		? "INSERT INTO t SELECT :client_id, repeat('x', 3950) FROM generate_series(1, $options{kilobytes} / 4);"
		: "INSERT INTO t VALUES (:client_id, 'x');");

	# A server that has run for a while recycles WAL segments, and creates none.
	$primary->query("SELECT pg_logical_emit_message(true, '', ''); SELECT pg_switch_wal();" x 30) if $options{kilobytes};
	return;
}

sub early_measure ($run, $variant, %options)
{
	my ($primary, @standbys) = ($run->{primary}, $run->{standbys}->@*);
	my $on = $variant eq 'on';
	$_->set('pg_headway.early_send' => $on ? 'on' : 'off') for $primary, @standbys;
	$primary->wait_for_catchup($_) for @standbys;
	$primary->query('TRUNCATE t; CHECKPOINT; SELECT headway.reset_stats()');
	$primary->wait_for_catchup($_), $_->query('CHECKPOINT') for @standbys;
	$primary->wait_until('SELECT count(*) FROM headway.wal_senders WHERE sends_early', $on ? scalar @standbys : 0);

	local $ENV{PGOPTIONS} = '-c synchronous_commit=' . ($variant eq 'limit' ? 'local' : $options{level} // 'on');
	my $result = pgbench($primary, qw(--no-vacuum --protocol=prepared --log),
		"--file=$run->{script}", "--client=$options{clients}", '--time=' . $run->seconds);

	my ($early, $buffers, $files) = map { $primary->counter('wal_senders', "${_}_bytes") } qw(early buffer_read file_read);
	expect_equal('early send ran', $early > 0, $on && !$options{standbys});
	return { %$result, '% read from files' => 100 * $files / ($buffers + $files) };
}

sub early_check ($run)
{
	my $primary = $run->{primary};
	for my $standby ($run->{standbys}->@*)
	{
		$primary->wait_for_catchup($standby);
		expect_equal($standby->name, $standby->contents('t'), $primary->contents('t'));
	}
	return;
}

sub early_workload ($name, $title, $target, %options)
{
	return workload(
		name => $name,
		title => $title,
		disk => $options{disk} // { sync_ms => 2 },
		demo => $options{demo},
		metrics => [ 'TPS', 'median ms', 'p99 ms', '% read from files' ],
		variants => [ qw(off on), $options{standbys} ? () : 'limit' ],
		targets => [ { variant => 'on', over => 'off', at_least => $target } ],
		setup => sub ($run) { early_setup($run, %options) },
		measure => sub ($run, $variant) { early_measure($run, $variant, %options) },
		check => \&early_check);
}

early_workload('insert_1', 'one-row inserts, synchronous standby, 1 client', 1.85, clients => 1, demo => 1);
early_workload('insert_8', 'one-row inserts, synchronous standby, 8 clients', 1.45, clients => 8);
early_workload('insert_32', 'one-row inserts, synchronous standby, 32 clients', 1.3, clients => 32);
early_workload(
	'large', '36 kB transactions, 32 clients, remote_write, 1 ms of network each way', 1.15,
	clients => 32,
	kilobytes => 36,
	level => 'remote_write',
	delay_ms => 1);
for ([ 40, 1, 1.55 ], [ 40, 8, 1.25 ], [ 400, 1, 1.3 ], [ 400, 8, 1.1 ], [ 4000, 1, 1.25 ], [ 40_000, 1, 1 ])
{
	my ($kilobytes, $clients, $target) = @$_;
	early_workload(
		"commits_${kilobytes}_kb_$clients",
		'commits of ' . ($kilobytes < 1000 ? "$kilobytes kB" : $kilobytes / 1000 . ' MB') . ', ' . ($clients == 1 ? '1 client' : "$clients clients"),
		$target,
		clients => $clients,
		kilobytes => $kilobytes,
		disk => { sync_ms => 1, megabytes_per_second => 125 });
}
early_workload("local_$_", 'one-row inserts, synchronous standby on the same disk, ' . ($_ == 1 ? '1 client' : "$_ clients"), 1, clients => $_, disk => 'real')
  for 1, 8;
early_workload('standbys_8', 'one-row inserts, 8 asynchronous standbys, 8 clients', 1, clients => 8, standbys => 8);

workload(
	name => 'memory',
	title => 'peak resident memory while a standby that has stalled catches up',
	disk => {},
	rounds => 1,
	no_gains => 1,
	metrics => [ 'walsender MB', 'walreceiver MB' ],
	variants => [ map { "$_ MB behind" } 64, 1024 ],
	setup => sub ($run) {

		# The shared pages that a process has touched count as resident.
		early_setup($run, wal_buffers => '1MB');
		$run->{primary}->set(synchronous_commit => 'local');
		$_->set('pg_headway.early_send' => 'on', wal_keep_size => '2GB') for $run->{primary}, $run->{standbys}->@*;
	},
	measure => sub ($run, $variant) {
		my ($primary, $standby) = ($run->{primary}, $run->{standbys}[0]);
		my ($megabytes) = $variant =~ /(\d+)/;
		$primary->wait_until('SELECT sends_early FROM headway.wal_senders');
		my ($sender, $receiver) =
		  ($primary->query('SELECT pid FROM pg_stat_replication'), $standby->query('SELECT pid FROM pg_stat_wal_receiver'));

		kill 'STOP', $receiver;
		$primary->query("SELECT pg_logical_emit_message(true, '', repeat('x', 1 << 20)) FROM generate_series(1, $megabytes)");
		kill 'CONT', $receiver;
		$primary->wait_for_catchup($standby);
		return { 'walsender MB' => peak_megabytes($sender), 'walreceiver MB' => peak_megabytes($receiver) };
	});

1;
