# Runs a Kubernetes node in the current directory, as the first process of new mount, pid and UTS namespaces. Its network has
# 192.0.2.1 and no route out. $1 is the prefix of the programs, and $2 an OCI archive for the node to have.
PATH=$1/bin:$PATH
hostname node
for place in /run /var/lib /var/log; do mount -t tmpfs none $place; done

# The kubelet would change these settings for the whole host.
mount --bind -o ro /proc/sys /proc/sys
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    echo "${setting#*=}" >"/run/${setting//[\/=]/-}"
    mount --bind "/run/${setting//[\/=]/-}" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

mkdir cni
echo '{"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}' >cni/lo.conflist
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$1/lib/cni", conf_dir = "$PWD/cni" }
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
failSwapOn: false
featureGates: { KubeletInUserNamespace: true }
evictionHard: { memory.available: 1Mi }
END
cat >config <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{ name: test, context: { cluster: test, user: test } }]
clusters: [{ name: test, cluster: { server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true } }]
users: [{ name: test, user: { token: only-for-this-test } }]
END
echo 'only-for-this-test,test,test,system:masters' >tokens.csv
openssl genrsa -out accounts.key 2048 2>/dev/null
export KUBECONFIG=$PWD/config

etcd --data-dir /var/lib/etcd &>etcd.log &
containerd --config containerd.toml &>containerd.log &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir /run/certs --token-auth-file tokens.csv \
    --advertise-address 192.0.2.1 --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer test \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --disable-admission-plugins TaintNodesByCondition &>apiserver.log &

builder=(buildah --root /run/images --runroot /run/building --storage-driver vfs)
pause=$("${builder[@]}" from scratch)
"${builder[@]}" copy -q "$pause" /bin/busybox /sleep
"${builder[@]}" config --entrypoint '["/sleep", "infinity"]' "$pause"
"${builder[@]}" commit -q "$pause" docker-archive:pause.tar:localhost/pause:1 >/dev/null
for archive in pause.tar "$2"; do ctr --namespace k8s.io images import "$archive" >/dev/null; done

until kubectl get --raw /readyz &>/dev/null; do sleep 0.2; done
kube-controller-manager --kubeconfig config --leader-elect=false --secure-port 0 \
    --controllers job,serviceaccount,garbagecollector,ttl-after-finished &>controllers.log &
kube-scheduler --kubeconfig config --leader-elect=false --secure-port 0 &>scheduler.log &
kubelet --kubeconfig config --config kubelet.yaml --node-ip 192.0.2.1 &>kubelet.log &
until kubectl wait --for condition=Ready node/node &>/dev/null && kubectl get serviceaccount default &>/dev/null; do sleep 0.2; done
echo ready
wait
