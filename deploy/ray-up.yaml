# A Ray cluster on AWS. From the repository's root:
#   ray up deploy/ray-up.yaml
#   ray exec deploy/ray-up.yaml 'corral up ~/corral/deploy/cluster.yaml --address auto --wait-for-nodes'
#   ray attach deploy/ray-up.yaml --port-forward 8000
cluster_name: corral
max_workers: 4
provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: {InstanceType: m6i.xlarge}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

file_mounts: {"~/corral": "."}
rsync_filter: [.gitignore]
setup_commands:
  - pip install --quiet uv && uv venv --allow-existing --python 3.11 ~/env
  - uv pip install --python ~/env "$HOME/corral[vllm,hf,ui,ray,redis]" boto3
  - grep -q '~/env/bin' ~/.bashrc || echo 'export PATH=~/env/bin:$PATH' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_REPORT_URL=none ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
