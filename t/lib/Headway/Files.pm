# Damaging, saving and putting back the files of a stopped server.
package Headway::Files;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use PostgreSQL::Test::Utils;

our @EXPORT = qw(overwrite replace_file restamp_state_file);

sub overwrite
{
	my ($path, $offset, $bytes) = @_;
	open my $file, '+<:raw', $path or croak "could not open $path: $!";
	seek $file, $offset, 0 or croak "could not seek in $path: $!";
	print $file $bytes;
	close $file or croak "could not write $path: $!";
	return;
}

sub replace_file
{
	my ($path, $bytes) = @_;
	unlink $path;
	append_to_file($path, $bytes);
	return;
}

sub _crc32c
{
	my ($bytes) = @_;
	my $crc = 0xFFFFFFFF;
	for my $byte (unpack 'C*', $bytes)
	{
		$crc ^= $byte;
		$crc = ($crc >> 1) ^ ($crc & 1 ? 0x82F63B78 : 0) for 1 .. 8;
	}
	return $crc ^ 0xFFFFFFFF;
}

# Gives a state file another "version" or "cluster", with a CRC to match.
sub restamp_state_file
{
	my ($path, $field) = @_;
	my $sector = substr slurp_file($path), 0, 512;
	vec($sector, { version => 4, cluster => 8 }->{$field}, 8) ^= 0x40;
	overwrite($path, 0, substr($sector, 0, 508) . pack 'L', _crc32c(substr $sector, 0, 508));
	return;
}

1;
