"""python accelerate_on_loopback.py ACCELERATE_LAUNCH_ARGS"""

from accelerate.commands import launch

from loopback import serve_store

arguments = launch.launch_command_parser().parse_args()
store = serve_store(0)
arguments.main_process_ip, arguments.main_process_port = "127.0.0.1", store.port
# It would take our own store for another job's.
launch.prepare_multi_gpu_env.__globals__["is_port_in_use"] = lambda port: False
launch.launch_command(arguments)
