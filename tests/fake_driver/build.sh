#!/usr/bin/env bash
# Usage: build.sh PYTHON FOLDER [TORCH_NPU_VERSION]
# Makes FOLDER/venv, with the real torch_npu wheel over PYTHON's other packages, and in FOLDER/lib the fake driver and
# the stand-in libopapi.
set -euo pipefail
source=$(cd "$(dirname "$0")" && pwd)
python=$1 folder=$2 version=${3:-2.13.0}
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

"$python" -m venv --without-pip "$folder/venv"
own=$("$folder/venv/bin/python" -c "$packages")
[ -d "$own/torch_npu-$version.dist-info" ] ||
  "$python" -m pip install --quiet --no-deps --upgrade --target "$own" "torch-npu==$version" pyyaml
echo "import site; site.addsitedir('$("$python" -c "$packages")')" > "$own/borrowed.pth"

mkdir -p "$folder/lib"
cd "$folder/lib"
# Whatever the wheel links to, or looks up as it runs, and driver.c does not define, succeeds and does nothing.
{
  nm -D --undefined-only "$own"/torch_npu/lib/*.so "$own"/torch_npu/_C*.so | awk '{print $2}' | grep -E '^(acl|Hccl|Msprof|rt[A-Z])'
  printf '%s\n' aclSetCompileopt aclrtSetDeviceSatMode aclrtSetOpWaitTimeout aclrtSetStreamFailureMode \
    aclrtSynchronizeStreamWithTimeout aclrtSetOpExecuteTimeOut aclrtCtxSetSysParamOpt aclrtSetSysParamOpt \
    aclrtDestroyStreamForce aclrtCreateEventWithFlag aclrtQueryEventStatus aclrtPeekAtLastError aclrtGetLastError \
    aclrtSetStreamOverflowSwitch
} | sort -u | sed 's/.*/__attribute__((weak)) long &() { return 0; }/' > nothing.c
gcc -w -fPIC -shared -Wl,-soname,libascendcl.so -o libascendcl.so "$source/driver.c" nothing.c
for name in hccl acl_op_compiler ge_runner graph acl_tdt_channel; do
  gcc -w -fPIC -shared -o "lib$name.so" -x c /dev/null -L. -Wl,--no-as-needed -lascendcl
done

{ cat "$source/opapi.c"; sed -n 's/^def \(aclnn[A-Za-z0-9]*\)(.*/KERNEL(\1)/p' "$source/opapi_kernels.py"; } |
  gcc -Wall -fPIC -shared -Wl,-soname,libopapi.so -o libopapi.so -x c - -ldl
cp "$source/opapi_kernels.py" .
touch "$folder/ready"
