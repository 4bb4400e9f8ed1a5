# An all-reduce over two whole nodes of 8 GPUs, with all their HCAs. The image and the log are as for nccl.yaml.
#
# The kubelets' topologyManagerPolicy must be restricted, best-effort or none. Under single-numa-node no
# container can have GPUs of two NUMA zones, and these pods would stay Pending.
apiVersion: v1
kind: Service
metadata:
  name: nccl-whole-node
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: nccl-whole-node
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nccl-whole-node
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations:
        # Neither pod takes a node until both have one. Keep it equal to parallelism.
        numafit.io/gang-size: "2"
    spec:
      schedulerName: numafit
      subdomain: nccl-whole-node
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ranks
          image: your-pytorch-image
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=nccl-whole-node-0.nccl-whole-node
            - --no-python
            - python3
            - -c
            - |
              import os, torch, torch.distributed as dist
              torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
              dist.init_process_group("nccl")
              ones = torch.ones(1 << 26, device="cuda")
              dist.all_reduce(ones)
              assert (ones == dist.get_world_size()).all()
              print(f"rank {dist.get_rank()} has the right sum")
              dist.destroy_process_group()
          env:
            - {name: NCCL_DEBUG, value: INFO}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              # Lifts the memlock limit, for root only. Other users need it raised in the container runtime.
              add: [IPC_LOCK]
          resources:
            # No CPU limit, so the pod is Burstable and neither CPUs nor memory are pinned. Pinned, they would
            # have to need as many zones as the GPUs do, or `restricted` would refuse the pod.
            requests:
              cpu: 32
            limits:
              memory: 128Gi
              nvidia.com/gpu: 8
              # One slot on every HCA. NCCL gives each rank the nearest.
              rdma/hca-all: 1
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
