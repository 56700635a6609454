# The Prometheus queries run as a monitor, and the alerts name their metrics.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use PostgreSQL::Test::Utils;
use Test::More;

my $cluster = Headway::AllFeatures->new;
my ($primary, undef, $subscriber) = my @nodes = $cluster->nodes;
$_->query('CREATE ROLE exporter IN ROLE pg_monitor') for $primary, $subscriber;
$cluster->ledger->start($primary);
$cluster->every_feature_runs('to be monitored');
$cluster->ledger->stop;

my %metrics;
my $queries = slurp_file('monitoring/queries.yml');
while ($queries =~ /^(\w+):\n  query: (.*)\n  metrics:\n((?:    - .*\n)+)/mg)
{
	my ($name, $query, $list) = ($1, $2, $3);
	my @columns = $list =~ /- (\w+):/g;
	my @answers = map { [ split /\n/, $_->query("SET ROLE exporter;\n\\pset tuples_only off\n\\pset footer off\n$query") ] } @nodes;
	is($answers[0][0], join('|', @columns), "$name has the columns that it declares");
	ok((grep { @$_ > 1 } @answers), 'and rows on some node');
	$metrics{"${name}_$_"} = 1 for @columns;
}
is(scalar(grep { /_feature$|_subname$|_slot_name$/ } keys %metrics), 3, 'the whole file was read');

my @used = map { /(headway_\w+)/g } slurp_file('monitoring/alerts.yml') =~ /expr: (.*)/g;
cmp_ok(scalar @used, '>', 0, 'there are alerts');
is_deeply([ grep { !$metrics{$_} } @used ], [], 'on metrics that exist');

done_testing();
