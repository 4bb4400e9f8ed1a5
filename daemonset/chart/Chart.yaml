apiVersion: v2
name: numafit
description: NUMA-aware GPU and RDMA placement for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [gpu, rdma, numa, scheduler, device-plugin]
