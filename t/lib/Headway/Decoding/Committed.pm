# Reduces a plugin's output to what a consumer ends up with, which does not
# depend on where the blocks of a stream begin and end.
package Headway::Decoding::Committed;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';

our @EXPORT = qw(committed_changes replayed_tables);

# Each parser takes its state, a row's top-level xid and its data.  It returns
# nothing, or an event, the (sub)transaction's xid and the event's content.

my %pgoutput_ends = (
	C => 'commit',
	c => 'commit',
	P => 'prepare',
	p => 'prepare',
	K => 'commit_prepared',
	r => 'rollback_prepared',
	A => 'abort');

sub _pgoutput ($state, $top, $data)
{
	my ($kind, $body) = unpack 'a a*', $data;
	$state->{streaming} = $kind eq 'S' if $kind =~ /[SE]/;
	if ($pgoutput_ends{$kind})
	{
		my $own = $kind eq 'A' ? {} : delete $state->{streamed_relations}{$top} // {};
		$state->{relations}{$_} = $own->{$_} for keys %$own;
		return ($pgoutput_ends{$kind}, $top);
	}
	return unless $kind =~ /[RIUDTM]/;

	my ($xid, $relations) = ($top, $state->{relations} //= {});
	if ($state->{streaming})
	{
		($xid, $body) = unpack 'N a*', $body;
		$relations = $state->{streamed_relations}{$top} //= {};
	}
	return (ord $body ? 'message' : 'notice', $xid, $body) if $kind eq 'M';

	my $relation = unpack $kind eq 'T' ? 'x5 N' : 'N', $body;
	return ('change', $xid, "$kind$body of $relations->{$relation}") if $kind ne 'R';
	$relations->{$relation} = $body;
	return;
}

sub _catalog_probe ($state, $top, $data)
{
	my ($event, $xid, $detail, $sees) = $data =~ /^(\w+) (\d+) (\S+)( sees \S+)?/;
	return if $event eq 'begin';
	return ($event, $xid, $event eq 'change' ? "$detail$sees" : $detail);
}

my @test_decoding_events = (
	[ qr/^(table |streaming (change|truncate))/, 'change' ],
	[ qr/^(streaming )?message: transactional: 1/, 'message' ],
	[ qr/^COMMIT PREPARED/, 'commit_prepared' ],
	[ qr/^ROLLBACK PREPARED/, 'rollback_prepared' ],
	[ qr/^(PREPARE|preparing)/, 'prepare' ],
	[ qr/^(COMMIT|committing)/, 'commit' ]);

# It streams no content, so the positions have to do.
sub _test_decoding ($state, $top, $data)
{
	my ($match) = grep { $data =~ $_->[0] } @test_decoding_events;
	return $match ? ($match->[1], $top, '') : ();
}

my %parsers = (
	pgoutput => \&_pgoutput,
	catalog_probe => \&_catalog_probe,
	test_decoding => \&_test_decoding);

# A message has the position of the record after it, and stock puts the two in
# either order.
sub _in_order (@changes)
{
	use sort 'stable';
	return map { "$_->{lsn} $_->{event} $_->{content}" }
	  sort { $a->{lsn} <=> $b->{lsn} || $b->{event} cmp $a->{event} } @changes;
}

# Rows are [position, xid, data].  Plugins do not say which subtransaction a
# message belongs to, and test_decoding does not for changes either, so those
# count only if %$surviving has them: fill it from a run that does not stream.
sub committed_changes ($plugin, $rows, $surviving)
{
	my (%state, %pending, %prepared, %aborted, @result);
	my $fills = !%$surviving;
	for my $row (@$rows)
	{
		my ($lsn, $top, $data) = @$row;
		my ($event, $xid, $content) = $parsers{$plugin}->(\%state, $top, $data) or next;
		if ($event eq 'change' || $event eq 'message')
		{
			$surviving->{"$event $lsn"} = 1 if $fills;
			next
			  if ($event eq 'message' || $plugin eq 'test_decoding')
			  && !$surviving->{"$event $lsn"};
			push $pending{$top}->@*, { lsn => $lsn, xid => $xid, event => $event, content => $content };
		}
		elsif ($event eq 'commit' || $event eq 'prepare')
		{
			my @changes = grep { !$aborted{ $_->{xid} } } (delete $pending{$top} // [])->@*;
			push @result, [ @changes ? (_in_order(@changes), "$event $top") : () ];
			$prepared{$top} = $result[-1] if $event eq 'prepare';
		}
		elsif ($event eq 'abort')
		{
			$aborted{$xid} = 1;
		}
		else
		{
			# How much of a rolled-back transaction is sent depends on memory.
			$prepared{$top}->@* = () if $event eq 'rollback_prepared';
			push @result, ["$lsn $event"];
		}
	}
	return [ map { @$_ } @result ];
}

# Takes a row of pgoutput off the front of the string.  An unchanged TOAST value is undef.
sub _take_row ($data)
{
	my @values;
	for (1 .. unpack 'x n', substr $$data, 0, 3, '')
	{
		my $kind = substr $$data, 0, 1, '';
		push @values, $kind eq 't' ? substr $$data, 0, unpack('N', substr $$data, 0, 4, ''), '' : undef;
	}
	return @values;
}

# What a subscriber's tables hold after pgoutput's committed changes, by their names.
# Each has a key that never changes, and one value.
sub replayed_tables ($changes, @names)
{
	my %tables = map { $_ => {} } @names;
	for (@$changes)
	{
		my ($kind, $data, $name) = /^\d+ change (.).{4}(.*) of .{4}\w+\0(\w+)\0/s or next;
		my $table = $tables{$name} or next;
		if ($kind eq 'T')
		{
			%$table = ();
			next;
		}

		my ($key, $value) = _take_row(\$data);
		($key, $value) = _take_row(\$data) if length $data;
		die "$kind of the row $key of $name is out of order" if exists $table->{$key} == ($kind eq 'I');
		if ($kind eq 'D') { delete $table->{$key} }
		else { $table->{$key} = $value // $table->{$key} }
	}
	return \%tables;
}

1;
