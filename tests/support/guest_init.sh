#!/busybox sh
# Process 1 of the tests' guest. Its root is the host's, read-only, under a layer in the guest's own memory.
set -e
/busybox mkdir /bin /host /changes /new
/busybox mkdir -p /proc && /busybox mount -t proc none /proc
/busybox --install -s /bin
for module in netfs 9pnet 9pnet_virtio 9p overlay; do
    insmod "/modules/$module.ko"
done
over_9p=trans=virtio,version=9p2000.L,msize=524288
mount -t 9p -o "$over_9p,ro,cache=loose" host /host
mount -t tmpfs -o size=75% none /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work none /new

mount -t proc none /new/proc
mount -t sysfs none /new/sys
mount -t devtmpfs none /new/dev
mkdir -p /new/dev/shm /new/dev/pts /new/guest/exchange /new/guest/tmp
mount -t devpts none /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin && ln -s fd/1 /new/dev/stdout && ln -s fd/2 /new/dev/stderr
for folder in run dev/shm guest/tmp; do
    mount -t tmpfs none "/new/$folder"
done
mount -t 9p -o "$over_9p" exchange /new/guest/exchange
cp /busybox /new/guest
hostname localhost
ip link set lo up

exec switch_root /new /bin/sh -c '
    sh /guest/exchange/command </dev/null >/guest/exchange/output 2>&1
    echo $? >/guest/exchange/status
    /guest/busybox reboot -f'
