#!/usr/bin/env bash
# Starts Rollcall's jobs with Apptainer, for sites without enroot. It takes the commands and variables of
# launch_enroot.sh, and $SQUASH_FILE is a SIF file.
set -euo pipefail

case ${1-} in
import)
    reference=${IMAGE/\#//}
    [[ $IMAGE_ARCH == aarch64 ]] && arch=arm64 || arch=amd64
    # Its cache would keep a second copy of each image in the home folder.
    apptainer pull --disable-cache --arch "$arch" "$SQUASH_FILE" "docker://${reference/:sha256:/@sha256:}"
    ;;
start)
    shift
    for name in $CONTAINER_ENV; do
        export "APPTAINERENV_$name=${!name}" # not as an option, so that no secret shows in `ps`
    done
    options=(--bind "${CONTAINER_MOUNTS//$'\n'/,}")
    if [[ $NVIDIA_VISIBLE_DEVICES == all ]]; then # AMD's devices are among the mounts, and its libraries in the image
        options+=(--nv)
    fi
    trap '' USR2 # some sites send the time warning to every process, and it would end the squashfuse that serves /
    # Without --no-eval, a shell in the container would run what a variable's value holds between $( and ).
    exec apptainer --silent exec --cleanenv --no-eval --no-mount home,cwd --pwd / --writable-tmpfs \
        "${options[@]}" "$SQUASH_FILE" "$@"
    ;;
*)
    echo "usage: $0 import | start COMMAND..." >&2
    exit 2
    ;;
esac
