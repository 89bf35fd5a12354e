#!/usr/bin/env bash
# Starts Rollcall's jobs through srun's container flags. It takes the commands and variables of launch_enroot.sh.
set -euo pipefail

if [[ ! -w ${XDG_RUNTIME_DIR:-/run} ]]; then
    export XDG_RUNTIME_DIR=${TMPDIR:-/tmp}/rollcall-runtime-$UID
fi

case ${1-} in
import)
    # Given a reference, pyxis would import it again for every job.
    export ENROOT_TRANSFER_RETRIES=${ENROOT_TRANSFER_RETRIES:-3}
    enroot import --arch "$IMAGE_ARCH" -o "$SQUASH_FILE" "docker://$IMAGE"
    unsquashfs -s "$SQUASH_FILE" >/dev/null
    ;;
start)
    shift
    export ENROOT_LOGIN_SHELL=no # it would reset the image's PATH
    if [[ -z ${SLURMD_NODENAME-} ]]; then
        # `images import` runs outside any job. Like pyxis, this unpacks the image, so it needs no squashfuse.
        ENROOT_DATA_PATH=$(mktemp -d -p "${ENROOT_TEMP_PATH:-${TMPDIR:-/tmp}}")
        export ENROOT_DATA_PATH
        trap 'enroot remove --force image; rmdir "$ENROOT_DATA_PATH"' EXIT
        enroot create --name image "$SQUASH_FILE"
        options=()
        for name in $CONTAINER_ENV; do options+=(--env "$name"); done
        for mount in $CONTAINER_MOUNTS; do options+=(--mount "${mount%:*}:none:x-create=auto,rbind,${mount##*:}"); done
        enroot start --rw --rc "$CONTAINER_RC" "${options[@]}" image "$@"
        exit
    fi
    # Sites change pyxis's defaults, so each is spelled out. The step shares its CPUs with the one that supervises it.
    exec srun --overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" --unbuffered \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        --container-image="$SQUASH_FILE" \
        --container-mounts="${CONTAINER_MOUNTS//$'\n'/,}" \
        --container-env="${CONTAINER_ENV// /,}" \
        --container-writable --no-container-entrypoint --no-container-mount-home --no-container-remap-root \
        "$@"
    ;;
*)
    echo "usage: $0 import | start COMMAND..." >&2
    exit 2
    ;;
esac
