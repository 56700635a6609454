# In a container of "make image": its entry point, which the arguments give, starts
# the base's cluster on the hooked server, and every feature works.
use strict;
use warnings FATAL => 'all';

use Headway::Debian;
use Test::More;

like(installed_version($_), qr/\+build\.headway/, "$_ is ours") for qw(postgresql-18 postgresql-client-18 postgresql-18-jit);
unlike(try_shell('dpkg --verify $(dpkg-query -W | sed -n "s/\\t.*headway.*//p")'), qr/^..5\S* +\/usr\/lib/m, 'each of their programs is the one in the package');
unlike(shell('grep -rh ^deb /etc/apt/sources.list*; find / -xdev -path /mnt -prune -o -name core_hooks.patch -print; dpkg-query -W'),
	qr/file:|core_hooks|^bison\t/m, 'nothing of the build is left');

is(shell('tail -n 1 /usr/share/postgresql/18/postgresql.conf.sample'), '# of the base', "the base's sample configuration stays");

shell('pg_conftool 18 main set shared_preload_libraries pg_headway; runuser -u postgres -- "$@"', @ARGV);
debians_features_work('in the image');
query('main', 'CREATE EXTENSION pg_headway');
every_feature_works();
shell("pg_ctlcluster 18 $_ stop") for qw(subscriber main standby);

done_testing();
