# An all-reduce between two nodes: two ranks, each with one GPU and the HCA beside it. Built-in kinds only.
# Set the image to one with PyTorch, CUDA and rdma-core, then:
#
#     kubectl apply -f nccl.yaml && kubectl logs -f job/nccl
#
# Look for "NET/IB" in the log. "NET/Socket" means that NCCL has fallen back to TCP.
# On RoCE each pod also needs an interface on that network, as in rdma-roce-macvlan.yaml.
apiVersion: v1
kind: Service
metadata:
  name: nccl
spec:
  # Gives rank 0 the name nccl-0.nccl.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: nccl
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nccl
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations:
        # Neither rank is bound until both have a place. Keep it equal to parallelism.
        numafit.io/gang-size: "2"
        # Their HCAs are on one rail. Leave this out if your rails are routed to each other.
        numafit.io/same-rails: "true"
        # Wait for a pair that is as close as the node's best, rather than take a worse one now.
        numafit.io/require-pair: closest
    spec:
      schedulerName: numafit
      subdomain: nccl
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: nccl
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: rank
          image: your-pytorch-image
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=nccl-0.nccl
            - --no-python
            - python3
            - -c
            - |
              import torch, torch.distributed as dist
              dist.init_process_group("nccl")
              ones = torch.ones(1 << 26, device="cuda")
              dist.all_reduce(ones)
              assert (ones == dist.get_world_size()).all()
              print(f"rank {dist.get_rank()} has the right sum")
              dist.destroy_process_group()
          env:
            # Leave NCCL_IB_HCA out: numafit sets it for each pod, and a value here would win.
            - {name: NCCL_DEBUG, value: INFO}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              # Lifts the memlock limit, for root only. Other users need it raised in the container runtime.
              add: [IPC_LOCK]
          resources:
            # Limits alone, with whole CPUs, put CPUs and memory in the GPU's NUMA zone.
            limits:
              cpu: 8
              memory: 16Gi
              nvidia.com/gpu: 1
              rdma/hca: 1
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # The default 64 MiB is too little for NCCL. What is used counts against the memory limit.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
