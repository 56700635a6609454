# postgres_exporter and sql_exporter serve the shipped queries, and Prometheus accepts the alerts.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use Headway::Wait;
use HTTP::Tiny;
use PostgreSQL::Test::Utils;
use Test::More;

command_like([qw(promtool check rules monitoring/alerts.yml)], qr/SUCCESS: [1-9]\d* rules/, 'the alert rules are valid');

my $cluster = Headway::AllFeatures->new;
my ($primary, undef, $subscriber) = $cluster->nodes;
$_->query('CREATE ROLE exporter LOGIN IN ROLE pg_monitor') for $primary, $subscriber;
$cluster->ledger->start($primary);
$cluster->every_feature_runs('to be monitored');
$cluster->ledger->stop;
$cluster->subscribe_under_awkward_names;

my $sql_exporter_config = PostgreSQL::Test::Utils::tempdir . '/sql_exporter.yml';
append_to_file($sql_exporter_config,
	"target: {data_source_name: 'postgres:" . $primary->host . "/postgres?sslmode=disable', collectors: [pg_headway]}\n"
	  . "collector_files: ['$ENV{PWD}/monitoring/pg_headway.collector.yml']\n");
my %exporters = (
	postgres_exporter => [qw(prometheus-postgres-exporter --extend.query-path=monitoring/queries.yml)],
	sql_exporter => [ "$ENV{BUILD_DIR}/sql_exporter/sql_exporter", "--config.file=$sql_exporter_config" ]);

sub scrape
{
	my ($command, $node) = @_;
	my $address = '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port();
	local %ENV = (
		PATH => $ENV{PATH},
		PGHOST => $node->host,
		PGPORT => $node->port,
		PGUSER => 'exporter',
		DATA_SOURCE_NAME => 'dbname=postgres sslmode=disable');
	my $exporter = IPC::Run::start([ @$command, "--web.listen-address=$address" ]);
	my $page = eval {
		wait_for(
			'the exporter',
			sub {
				my $response = HTTP::Tiny->new->get("http://$address/metrics");
				return $response->{success} && $response->{content};
			});
	};
	$exporter->kill_kill;
	return $page // die $@;
}

for my $name (sort keys %exporters)
{
	my $pages = join '', map { scrape($exporters{$name}, $_) } $cluster->nodes;
	like($pages, qr/^$_(\{.*\})? [1-9]/m, "$name: $_ has moved")
	  for map { "headway_$_" }
	  qw(wal_sender_early_bytes wal_receiver_early_bytes double_writes_pages_written decoding_snapshots_deferred apply_parallel_transactions);
	is(scalar(() = $pages =~ /^headway_apply_workers\{/mg), 5, "$name: each subscription has its series, whatever its name");
	like($pages, qr/^$_\b/m, "$name: an alert finds $_") for slurp_file('monitoring/alerts.yml') =~ /\b(headway_\w+)/g;
}

done_testing();
