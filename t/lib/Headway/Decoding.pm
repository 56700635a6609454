
=pod

=head1 NAME

Headway::Decoding - decodes the same WAL in several ways, to compare

=head1 FUNCTIONS

A I<way> is a hash: C<slot>, C<plugin> (default: the slot's name), C<lazy>
and C<skip> (C<on>, C<off>, or absent for the server's setting), C<memory>, C<stream> (true, or
C<immediate>), C<two_phase>, C<toggle>, C<publications>, C<origin>, C<upto>, C<consume>,
and C<digest> for one row that stands for all the bytes.

=over

=cut

package Headway::Decoding;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use Headway::Node;
use Test::More ();

our @EXPORT = qw(decoding_node create_slots decode plugin_options same_rows each_number storm @plugins);

our @plugins = qw(test_decoding pgoutput catalog_probe);

=item decoding_node($name, %options)

A node that is set up for decoding, with F<t/modules/catalog_probe.c> at hand,
and not yet started. Nothing changes its catalogs unasked.

=cut

sub decoding_node ($name, %options)
{
	my $node = Headway::Node->new($name, %options);
	$node->init(allows_streaming => 'logical');
	$node->configure(
		autovacuum => 'off',
		max_prepared_transactions => 10,
		max_replication_slots => 20,
		dynamic_library_path => "\$libdir:$ENV{RIG_DIR}",
		output_plugin_libraries => join(', ', @plugins, 'wal2json'));
	return $node;
}

=item create_slots($node)

A slot for each plugin, of the same name, and the table and the publication
that they need.

=cut

sub create_slots ($node)
{
	$node->query(
		join ';',
		'CREATE TABLE probed (value int) WITH (user_catalog_table)',
		'CREATE PUBLICATION everything FOR ALL TABLES',
		map { "SELECT pg_create_logical_replication_slot('$_', '$_')" } @plugins);
	return;
}

=item each_number($count, @statements)

A statement that runs those for each number up to C<$count>, committing after
each. C<%1$s> stands for the number.

=cut

sub each_number ($count, @statements)
{
	return "DO \$\$BEGIN FOR i IN 1..$count LOOP "
	  . join('', map { "EXECUTE format(\$q\$$_\$q\$, i); COMMIT; " } @statements)
	  . 'END LOOP; END$$';
}

=item storm($pairs, $columns = 1)

A statement that creates and drops that many tables, committing after each step.

=cut

sub storm ($pairs, $columns = 1)
{
	my $list = join ', ', map { "c$_ int" } 1 .. $columns;
	return each_number($pairs, "CREATE TABLE storm_%s ($list)", 'DROP TABLE storm_%s');
}

=item plugin_options($way)

The names and values of the options that the way's plugin gets.

=cut

sub plugin_options ($way)
{
	my $plugin = $way->{plugin} // $way->{slot};
	return (
		proto_version => $way->{stream} || $way->{two_phase} ? 3 : 1,
		publication_names => $way->{publications} // 'everything',
		messages => 'on',
		$way->{origin} ? (origin => $way->{origin}) : (),
		$way->{stream} ? (streaming => 'on') : (),
		$way->{two_phase} ? (two_phase => 'on') : ()) if $plugin eq 'pgoutput';
	return ('stream-changes' => $way->{stream} ? 'on' : 'off')
	  if $plugin eq 'test_decoding';
	return ('format-version' => 2, 'include-xids' => 'on') if $plugin eq 'wal2json';
	return map { $_ => 'on' } grep { $way->{$_} } qw(stream toggle);
}

sub _statements ($way)
{
	my $arguments = join ', ', "'$way->{slot}'",
	  $way->{upto} ? "'$way->{upto}'" : 'NULL', 'NULL',
	  map { "'$_'" } plugin_options($way);
	my $columns =
	  $way->{digest}
	  ? q{count(*), 0, md5(coalesce(string_agg(pg_lsn_send(lsn) || xidsend(xid) || data, ''), ''))}
	  : q{lsn - '0/0', xid, encode(data, 'hex')};
	return (
		$way->{lazy} ? "SET pg_headway.lazy_snapshots = $way->{lazy}" : (),
		$way->{skip} ? "SET pg_headway.skip_unpublished_changes = $way->{skip}" : (),
		"SET logical_decoding_work_mem = '" . ($way->{memory} // '64MB') . "'",
		'SET debug_logical_replication_streaming = '
		  . (($way->{stream} // '') eq 'immediate' ? 'immediate' : 'buffered'),
		"SELECT $columns FROM pg_logical_slot_"
		  . ($way->{consume} ? 'get' : 'peek')
		  . "_binary_changes($arguments)",
		"SELECT 'end'");
}

=item decode($node, @ways)

For each way, a list of rows, each C<[position, xid, data]>.

=cut

sub decode ($node, @ways)
{
	my @results = ([]);
	for (split /\n/, $node->query(join ";\n", map { _statements($_) } @ways))
	{
		my ($lsn, $xid, $hex) = split /\|/, $_, 3;
		if ($lsn eq 'end') { push @results, [] }
		else { push $results[-1]->@*, [ $lsn, $xid // 0, pack 'H*', $hex ] }
	}
	pop @results;
	return wantarray ? @results : $results[0];
}

=item same_rows($got, $expected, $name)

A test that two lists of rows, or of strings, are equal and not empty.

=cut

sub same_rows ($got, $expected, $name)
{
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	my @lists = map { [ (map { ref ? "@$_" : $_ } @$_), '(end)' ] } $got, $expected;
	my $row = 0;
	$row++ while $row < $lists[0]->$#* && $lists[0][$row] eq $lists[1][$row];
	return 1
	  if Test::More::ok(@$expected && $lists[0][$row] eq $lists[1][$row], $name);

	Test::More::diag("row $row, $_->[0]: " . substr($_->[1], 0, 300) =~ s/([^ -~])/sprintf '\\x%02x', ord $1/ger)
	  for [ got => $lists[0][$row] ], [ expected => $lists[1][$row] ];
	return 0;
}

=back

=cut

1;
