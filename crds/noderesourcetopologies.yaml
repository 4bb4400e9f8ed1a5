# The standard NodeResourceTopology type. A cluster that has it already, from Node Feature Discovery or
# scheduler-plugins for instance, can keep its copy.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderesourcetopologies.topology.node.k8s.io
  annotations:
    # The API server requires this of every group under k8s.io.
    api-approved.kubernetes.io: https://github.com/kubernetes/enhancements/pull/1870
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names:
    kind: NodeResourceTopology
    listKind: NodeResourceTopologyList
    plural: noderesourcetopologies
    singular: noderesourcetopology
    shortNames: [node-res-topo, nrt]
  versions:
    - name: v1alpha2
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Policy, type: string, jsonPath: '.attributes[?(@.name=="topologyManagerPolicy")].value'}
        - {name: Scope, type: string, jsonPath: '.attributes[?(@.name=="topologyManagerScope")].value'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What each NUMA zone of the node of the same name has, and how much of it is free.
          type: object
          required: [zones]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            topologyPolicies:
              description: Policy and scope in one word, for readers that predate the attributes.
              type: array
              items: {type: string}
            attributes: &attributes
              description: Named values, such as the kubelet's topology policy.
              type: array
              items:
                type: object
                required: [name, value]
                properties:
                  name: {type: string}
                  value: {type: string}
            zones:
              type: array
              items:
                type: object
                required: [name, type]
                properties:
                  name: {type: string, description: For a NUMA node "node-" and its id.}
                  type: {type: string, description: For a NUMA node "Node".}
                  parent: {type: string}
                  attributes: *attributes
                  costs:
                    description: The distance from this zone to each zone, itself included.
                    type: array
                    items:
                      type: object
                      required: [name, value]
                      properties:
                        name: {type: string}
                        value: {type: integer, format: int64}
                  resources:
                    description: >-
                      Per resource, all that the zone has (capacity), the part that pods can be given
                      (allocatable), and the part of that which no pod holds (available).
                    type: array
                    items:
                      type: object
                      required: [name, capacity, allocatable, available]
                      properties:
                        name: {type: string}
                        capacity: &quantity
                          x-kubernetes-int-or-string: true
                          anyOf: [{type: integer}, {type: string}]
                          pattern: '^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                        allocatable: *quantity
                        available: *quantity
