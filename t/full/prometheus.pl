# postgres_exporter serves the shipped queries, and Prometheus accepts the alerts.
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

sub scrape
{
	my ($node) = @_;
	my $address = '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port();
	local %ENV = (PATH => $ENV{PATH}, DATA_SOURCE_NAME => 'user=exporter dbname=postgres sslmode=disable ' . $node->connstr);
	my $exporter = IPC::Run::start(
		[ 'prometheus-postgres-exporter', "--web.listen-address=$address", '--extend.query-path=monitoring/queries.yml' ]);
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

my $pages = join '', map { scrape($_) } $cluster->nodes;
like($pages, qr/^$_\{.*\} [1-9]/m, "$_ has moved")
  for map { "headway_$_" }
  qw(wal_sender_early_bytes wal_receiver_early_bytes double_writes_pages_written decoding_snapshots_deferred apply_parallel_transactions);
like($pages, qr/^$_\{/m, "an alert finds $_") for slurp_file('monitoring/alerts.yml') =~ /\b(headway_\w+)/g;

done_testing();
