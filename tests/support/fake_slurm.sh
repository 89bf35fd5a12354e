#!/bin/sh
# Stands in for sbatch, squeue, sinfo, scontrol, scancel, srun and sacct, by the name that it is linked under, to
# inject what a real Slurm does not do on request. It starts nothing: a job is a line of $FAKE_SLURM/queue.
name=${0##*/}
set -f
[ ! -e "$FAKE_SLURM/hang-$name" ] || exec sleep 600
exec 9>>"$FAKE_SLURM/calls" && flock 9
[ "$1" != --test-only ] || name=sbatch-test
echo "$name $*" >>"$FAKE_SLURM/calls"
count=$(grep -c "^$name " "$FAKE_SLURM/calls")
# With SLURM_CLUSTERS, or on another cluster, squeue knows none of these jobs.
if [ "$name" = squeue ] && { [ -e "$FAKE_SLURM/empty-squeue-$count" ] || [ -n "$SLURM_CLUSTERS$FAKE_CLUSTER" ]; }; then
    exit
fi
if [ -e "$FAKE_SLURM/refuse-$name" ] || [ -e "$FAKE_SLURM/refuse-$name-$count" ]; then
    echo "$name: error: refused for the test" >&2
    exit 1
fi
# The file max-submit holds the site's MaxSubmitJobs, and the argument is an array's last index.
require_room() {
    [ -e "$FAKE_SLURM/max-submit" ] || return 0
    [ $(($(grep -cE 'PENDING|RUNNING' "$FAKE_SLURM/queue") + ${1:-0})) -ge "$(cat "$FAKE_SLURM/max-submit")" ] || return 0
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
    exit 1
}
case $name in
sbatch-test) require_room "$(echo "$*" | sed -n 's/.*--array=0-\([0-9]*\).*/\1/p')" ;;
sbatch)
    cp "$1" "$FAKE_SLURM/script-$count"
    env >"$FAKE_SLURM/environment-$count"
    job=$(sed -n 's/^#SBATCH --job-name=//p' "$1")
    last=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
    require_room "$last"
    seq 0 "${last:-0}" | sed "s/.*/$job|&|${count}_&|PENDING|30:00|Priority/" >>"$FAKE_SLURM/queue"
    echo "Submitted batch job $count"
    ;;
squeue) case $* in *--jobs=*) echo RUNNING ;; *) cat "$FAKE_SLURM/queue" ;; esac ;;
sinfo) printf '%s\n' 'gpu*|64|512000|1-00:00:00|gpu:h100:8(S:0-1)' 'cpu|16|64000|infinite|(null)' ;;
scontrol)
    printf '%s\n' "ClusterName             = ${FAKE_CLUSTER:-test}" 'MaxArraySize            = 1001' 'SLURM_VERSION           = 24.11.5'
    [ ! -e "$FAKE_SLURM/nodes" ] || cat "$FAKE_SLURM/nodes"
    [ ! -e "$FAKE_SLURM/max-submit" ] || echo 'AccountingStorageEnforce = associations,limits,qos'
    ;;
scancel)
    job='[^|]*' ids=
    for word; do
        case $word in --signal=*) exit ;; --name=*) job=${word#--name=} ;; [0-9]*) ids="$ids $word" ;; esac
    done
    for id in ${ids:-'[^|]*'}; do sed -i "/^$job|[^|]*|$id[_|]/d" "$FAKE_SLURM/queue"; done
    ;;
sacct) exit 1 ;;
esac
