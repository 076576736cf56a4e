"""The enums, structs and functions of hive.h, as ctypes sees them. Structs keep their C names."""

import ctypes
import importlib.util
import os
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int8,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

ABI_VERSION = 2
MAX_GRID_AXES = 4
MAX_DEPTH = 128
MAX_VALUE_BYTES = 65536


class Status(IntEnum):
    OK = 0
    PENDING = 1
    INVALID = -1
    MEMORY = -2
    TIMEOUT = -3
    CANCELLED = -4
    CLOSED = -5
    SYSTEM = -6
    UNREACHABLE = -7
    DENIED = -8
    FORMAT = -9
    LIMIT = -10
    NOT_FOUND = -11
    SCHEMA = -12
    NO_GROUP = -13
    LAYOUT = -14
    NOT_FINITE = -15
    PEER_LOST = -16
    PARTIAL_WRITE = -17


class Dtype(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    F64 = 3
    I8 = 4
    U8 = 5
    I16 = 6
    U16 = 7
    I32 = 8
    U32 = 9
    I64 = 10
    U64 = 11
    BOOL = 12
    F8_E4M3 = 13
    F8_E5M2 = 14
    C64 = 15
    F8_E8M0 = 16
    F8_E4M3FNUZ = 17
    F8_E5M2FNUZ = 18
    F4 = 19
    F6_E2M3 = 20
    F6_E3M2 = 21


class Codec(IntEnum):
    NONE = 0
    BF16 = 1
    BITS_16 = 2
    BITS_8 = 3
    BITS_4 = 4


class Type(IntEnum):
    NONE = 0
    NIL = 1
    BOOL = 2
    INT = 3
    UINT = 4
    FLOAT = 5
    STRING = 6
    BINARY = 7
    ARRAY = 8
    MAP = 9
    EXT = 10
    TIMESTAMP = 11


class Role(IntEnum):
    NODE = 0
    CLIENT = 1
    AUX = 2


class Mode(IntEnum):
    GRADIENTS = 0
    LOCAL_STEPS = 1
    DILOCO = 2


class Action(IntEnum):
    GO_ON = 0
    APPLY = 1
    LOADED = 2
    DONE = 3


class Rule(IntEnum):
    MEAN = 0
    MEDIAN = 1
    TRIMMED_MEAN = 2
    KRUM = 3
    TWO_STAGE = 4


class Operation(IntEnum):
    MEAN = 0
    SUM = 1
    MIN = 2
    MAX = 3
    BROADCAST = 4
    GATHER = 5
    BARRIER = 6


class ServerOptimizer(IntEnum):
    AVERAGE = 0
    ADAM = 1
    YOGI = 2


class Topology(IntEnum):
    FULL = 0
    RING = 1
    RANDOM = 2
    STAR = 3
    LIST = 4


class SplitAction(IntEnum):
    FORWARD = 0
    SERVE = 1
    BACKWARD = 2
    UPDATE = 3
    REPORT = 4


class SplitPass(IntEnum):
    TRAINING = 0
    VALIDATION = 1
    TEST = 2


class Aggregator(NamedTuple):
    """A hive_aggregator. Averagers and trainers take the first three rules."""

    rule: Rule
    faulty: int = 0


class Error(Exception):
    """A failure that hive.h reports. Its text names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = Status(status)

    def __str__(self) -> str:
        return str(self.args[1])


class hive_error(Structure):
    _fields_ = (
        ("status", c_int),
        ("message", c_char * 256),
    )


class hive_bytes(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_size_t),
    )


class hive_allocator(Structure):
    _fields_ = (
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("user", c_void_p),
    )


class hive_id(Structure):
    _fields_ = (("bytes", c_uint8 * 32),)


class hive_writer(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("capacity", c_size_t),
        ("size", c_size_t),
        ("status", c_int),
    )


class hive_reader(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_size_t),
        ("offset", c_size_t),
        ("status", c_int),
        ("problem", c_char_p),
    )


class hive_device(Structure):
    _fields_ = (
        ("read", c_void_p),
        ("write", c_void_p),
        ("user", c_void_p),
    )


class hive_tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("count", c_size_t),
        ("dtype", c_int),
        ("out", c_void_p),
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("dimensions", c_int),
        ("codec", c_int),
        ("device", POINTER(hive_device)),
    )


class hive_tensors(Structure):
    _fields_ = (
        ("tensors", POINTER(hive_tensor)),
        ("count", c_size_t),
    )


class hive_bundle(Structure):
    _fields_ = (
        ("metadata", hive_bytes),
        ("tensors", POINTER(hive_tensor)),
        ("tensor_count", c_size_t),
    )


class hive_config(Structure):
    _fields_ = (
        ("listen", c_char_p),
        ("peers", c_char_p),
        ("secret", c_char_p),
        ("background", c_bool),
        ("plaintext", c_bool),
        ("open_swarm", c_bool),
        ("client", c_bool),
        ("announce", c_char_p),
        ("identity_file", c_char_p),
        ("join_timeout_ms", c_int),
        ("backend", c_int),
        ("simd", c_int),
        ("allowed_ids", POINTER(hive_id)),
        ("allowed_id_count", c_size_t),
        ("storage_bytes", c_size_t),
        ("writer_storage_bytes", c_size_t),
        ("relay_bytes_per_second", c_size_t),
        ("allocator", hive_allocator),
        ("log", c_void_p),
        ("log_user", c_void_p),
        ("staging", hive_allocator),
        ("map_port", c_bool),
    )


class hive_node_info(Structure):
    _fields_ = (
        ("id", hive_id),
        ("backend", c_int),
        ("simd", c_int),
        ("joined", c_bool),
        ("client", c_bool),
    )


class hive_op_bytes(Structure):
    _fields_ = (
        ("done_bytes", c_uint64),
        ("total_bytes", c_uint64),
    )


class hive_put_options(Structure):
    _fields_ = (
        ("subkey", c_char_p),
        ("owned", c_bool),
        ("lifetime_ms", c_int64),
    )


class hive_record(Structure):
    _fields_ = (
        ("subkey", c_char_p),
        ("owned", c_bool),
        ("value", hive_bytes),
        ("writer", hive_id),
        ("version", c_uint64),
        ("time_left_ms", c_int64),
    )


class hive_call_options(Structure):
    _fields_ = (
        ("peer", POINTER(hive_id)),
        ("address", c_char_p),
        ("timeout_ms", c_int),
        ("max_reply_bytes", c_size_t),
    )


class hive_service_config(Structure):
    _fields_ = (
        ("method", c_char_p),
        ("announce", c_bool),
        ("queue_length", c_int),
        ("max_request_bytes", c_size_t),
    )


class hive_aggregator(Structure):
    _fields_ = (
        ("rule", c_int),
        ("faulty", c_int),
    )


class hive_averager_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("group_size", c_int),
        ("timeout_ms", c_int),
        ("min_group_size", c_int),
        ("window_ms", c_int),
        ("match_timeout_ms", c_int),
        ("stall_timeout_ms", c_int),
        ("role", c_int),
        ("bandwidth_mbps", c_double),
        ("group_bits", c_char_p),
        ("error_feedback", c_bool),
        ("aggregator", hive_aggregator),
        ("ranked", c_bool),
        ("rank", c_int),
        ("needs_all", c_bool),
    )


class hive_round_options(Structure):
    _fields_ = (
        ("tag", c_uint64),
        ("gather", hive_bytes),
        ("root", c_int),
        ("scatter", c_bool),
        ("non_finite", c_bool),
    )


class hive_member(Structure):
    _fields_ = (
        ("id", hive_id),
        ("role", c_int),
        ("weight", c_double),
        ("gather", hive_bytes),
        ("share", c_double),
        ("rank", c_int),
    )


class hive_round(Structure):
    _fields_ = (
        ("id", c_uint64),
        ("members", POINTER(hive_member)),
        ("member_count", c_size_t),
        ("own_index", c_size_t),
        ("retries", c_int),
        ("sent_bytes", c_uint64),
        ("received_bytes", c_uint64),
        ("match_ms", c_double),
        ("exchange_ms", c_double),
        ("commit_ms", c_double),
    )


class hive_download_options(Structure):
    _fields_ = (
        ("timeout_ms", c_int),
        ("max_bytes", c_size_t),
        ("patience_ms", c_int),
    )


class hive_metric(Structure):
    _fields_ = (("name", ctypes.c_char * 24), ("value", c_double))


class hive_peer_progress(Structure):
    _fields_ = (
        ("id", hive_id),
        ("step", c_uint64),
        ("samples", c_uint64),
        ("samples_per_second", c_double),
        ("client", c_bool),
        ("age_ms", c_int64),
    )


class hive_run_progress(Structure):
    _fields_ = (
        ("step", c_uint64),
        ("samples", c_uint64),
        ("target_batch_size", c_uint64),
        ("samples_per_second", c_double),
        ("next_step_ms", c_double),
        ("peers", POINTER(hive_peer_progress)),
        ("peer_count", c_size_t),
        ("metrics", hive_metric * 8),
        ("metric_count", c_size_t),
    )


class hive_trainer_config(Structure):
    _fields_ = (
        ("run", c_char_p),
        ("parameters", hive_tensors),
        ("gradients", hive_tensors),
        ("optimizer_state", hive_tensors),
        ("statistics", hive_tensors),
        ("buffers", hive_tensors),
        ("mode", c_int),
        ("target_batch_size", c_uint64),
        ("repair_steps", c_int),
        ("local_steps", c_int),
        ("average_gradients", c_bool),
        ("overlap", c_bool),
        ("outer_rate", c_double),
        ("outer_momentum", c_double),
        ("codec", c_int),
        ("error_feedback", c_bool),
        ("steps", c_uint64),
        ("min_peers", c_int),
        ("timeout_ms", c_int),
        ("stall_timeout_ms", c_int),
        ("seed", c_uint64),
        ("checkpoint", c_char_p),
        ("nonblocking", c_bool),
        ("aggregator", hive_aggregator),
        ("guard_ratio", c_double),
        ("frozen", hive_tensors),
        ("gradient_means", hive_tensors),
        ("trained", c_bool),
        ("rank", c_int),
    )


class hive_advice(Structure):
    _fields_ = (
        ("action", c_int),
        ("step", c_uint64),
        ("seed", c_uint64),
        ("skipped", c_bool),
        ("peers", c_size_t),
        ("samples", c_uint64),
        ("sent_bytes", c_uint64),
        ("refused", c_bool),
        ("accumulated", c_uint64),
        ("metrics", hive_metric * 8),
        ("metric_count", c_size_t),
    )


class hive_server_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("model", hive_tensors),
        ("quorum", c_int),
        ("deadline_ms", c_int),
        ("workers", c_int),
        ("round", c_uint64),
        ("epochs", c_double),
        ("extra_work", c_bool),
        ("codec", c_int),
        ("max_uploads", c_int),
        ("overlap", c_bool),
        ("max_age", c_int),
        ("compensation", c_double),
        ("momentum", c_double),
        ("plain_momentum", c_bool),
        ("aggregator", hive_aggregator),
        ("guard_ratio", c_double),
        ("checkpoint", c_char_p),
        ("buffers", hive_tensors),
        ("frozen", hive_tensors),
        ("max_lead", c_int),
        ("optimizer", c_int),
        ("rate", c_double),
        ("variance_momentum", c_double),
        ("epsilon", c_double),
        ("sample", c_int),
        ("seed", c_uint64),
    )


class hive_server_report(Structure):
    _fields_ = (
        ("round", c_uint64),
        ("workers", c_size_t),
        ("samples", c_uint64),
        ("missing", c_size_t),
        ("dropped", c_size_t),
        ("refused", c_size_t),
        ("refusal", hive_error),
        ("training_ms", c_double),
        ("communication_ms", c_double),
        ("idle_ms", c_double),
        ("loaded", c_bool),
    )


class hive_worker_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("model", hive_tensors),
        ("codec", c_int),
        ("timeout_ms", c_int),
        ("checkpoint", c_char_p),
        ("buffers", hive_tensors),
        ("frozen", hive_tensors),
    )


class hive_instruction(Structure):
    _fields_ = (
        ("round", c_uint64),
        ("epochs", c_double),
        ("finished", c_bool),
        ("dropped", c_bool),
        ("refused", c_bool),
    )


class hive_federation_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("model", hive_tensors),
        ("size", c_int),
        ("rank", c_int),
        ("deadline_ms", c_int),
        ("aggregator", hive_aggregator),
        ("topology", c_int),
        ("degree", c_int),
        ("neighbours", POINTER(c_int)),
        ("neighbour_count", c_size_t),
        ("global", hive_tensors),
        ("historical", hive_tensors),
        ("checkpoint", c_char_p),
        ("buffers", hive_tensors),
        ("frozen", hive_tensors),
    )


class hive_federation_report(Structure):
    _fields_ = (
        ("round", c_uint64),
        ("source", c_int),
        ("received", c_size_t),
        ("missing", c_size_t),
        ("refused", c_size_t),
        ("refusal", hive_error),
    )


class hive_expert(Structure):
    _fields_ = (
        ("cell", c_int * MAX_GRID_AXES),
        ("state", hive_tensors),
        ("checkpoint", c_char_p),
    )


class hive_expert_host_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("axes", c_int),
        ("experts", POINTER(hive_expert)),
        ("expert_count", c_size_t),
        ("input_width", c_size_t),
        ("output_width", c_size_t),
        ("batch_rows", c_size_t),
        ("queue_bytes", c_size_t),
    )


class hive_expert_batch(Structure):
    _fields_ = (
        ("expert", c_size_t),
        ("rows", c_size_t),
        ("inputs", c_void_p),
        ("gradients", c_void_p),
        ("results", c_void_p),
    )


class hive_mixture_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("grid", c_int * MAX_GRID_AXES),
        ("input_width", c_size_t),
        ("output_width", c_size_t),
        ("k", c_int),
        ("k_min", c_int),
        ("grace_ms", c_int),
        ("timeout_ms", c_int),
        ("codec", c_int),
    )


class hive_mixture_report(Structure):
    _fields_ = (
        ("experts", c_void_p),
        ("weights", c_void_p),
        ("asked", c_size_t),
        ("absent", c_size_t),
        ("absence", hive_error),
    )


class hive_split_config(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("server", c_bool),
        ("front", hive_tensors),
        ("gradients", hive_tensors),
        ("back", hive_tensors),
        ("width", c_size_t),
        ("label_width", c_size_t),
        ("label_dtype", c_int),
        ("codec", c_int),
        ("deadline_ms", c_int),
        ("rounds", c_uint64),
        ("round", c_uint64),
        ("clients", c_int),
        ("parallel", c_bool),
        ("rotate", c_bool),
        ("checkpoint", c_char_p),
        ("buffers", hive_tensors),
        ("frozen", hive_tensors),
        ("sweeps", c_uint64),
        ("threshold", c_double),
        ("threshold_decay", c_double),
    )


class hive_split_metrics(Structure):
    _fields_ = (
        ("rows", c_uint64),
        ("loss", c_double),
        ("score", c_double),
        ("computing_ms", c_double),
        ("waiting_ms", c_double),
    )


class hive_split_client(Structure):
    _fields_ = (
        ("id", hive_id),
        ("battery", c_double),
        ("failures", c_uint64),
        ("passes", hive_split_metrics * 3),
    )


class hive_split_report(Structure):
    _fields_ = (
        ("server", hive_id),
        ("finished", c_bool),
        ("batches", c_uint64),
        ("skipped", c_uint64),
        ("serving_ms", c_double),
        ("refusal", hive_error),
        ("clients", POINTER(hive_split_client)),
        ("client_count", c_size_t),
        ("evaluation", c_bool),
    )


class hive_split_task(Structure):
    _fields_ = (
        ("action", c_int),
        ("pass", c_int),
        ("round", c_uint64),
        ("batch", c_uint64),
        ("rows", c_size_t),
        ("activations", c_void_p),
        ("labels", c_void_p),
        ("gradient", c_void_p),
        ("losses", c_void_p),
        ("scores", c_void_p),
        ("loss", c_double),
        ("sent_bytes", c_uint64),
        ("report", POINTER(hive_split_report)),
        ("sweep", c_uint64),
    )


class hive_split_result(Structure):
    _fields_ = (
        ("rows", c_size_t),
        ("activations", c_void_p),
        ("labels", c_void_p),
        ("threshold", c_double),
        ("battery", c_double),
        ("evaluate", c_bool),
        ("finish", c_bool),
    )


_WRITER = POINTER(hive_writer)
_READER = POINTER(hive_reader)
_ERROR = POINTER(hive_error)
_BUNDLE = POINTER(hive_bundle)

# The result's type, and then those of the arguments.
_FUNCTIONS: dict[str, list[Any]] = {
    "hive_write_nil": [None, _WRITER],
    "hive_write_bool": [None, _WRITER, c_bool],
    "hive_write_int": [None, _WRITER, c_int64],
    "hive_write_uint": [None, _WRITER, c_uint64],
    "hive_write_double": [None, _WRITER, c_double],
    "hive_write_string": [None, _WRITER, c_char_p, c_size_t],
    "hive_write_binary": [None, _WRITER, c_char_p, c_size_t],
    "hive_write_ext": [None, _WRITER, c_int8, c_char_p, c_size_t],
    "hive_write_array": [None, _WRITER, c_size_t],
    "hive_write_map": [None, _WRITER, c_size_t],
    "hive_writer_make": [hive_writer, c_void_p, c_size_t],
    "hive_reader_make": [hive_reader, c_char_p, c_size_t],
    "hive_read_type": [c_int, _READER],
    "hive_read_nil": [None, _READER],
    "hive_read_bool": [c_bool, _READER],
    "hive_read_int": [c_int64, _READER],
    "hive_read_uint": [c_uint64, _READER],
    "hive_read_double": [c_double, _READER],
    "hive_read_string": [hive_bytes, _READER],
    "hive_read_binary": [hive_bytes, _READER],
    "hive_read_ext": [hive_bytes, _READER, POINTER(c_int8)],
    "hive_read_array": [c_size_t, _READER],
    "hive_read_map": [c_size_t, _READER],
    "hive_bundle_read": [c_int, _BUNDLE, POINTER(hive_tensor), c_size_t, _ERROR],
    "hive_aggregate": [
        c_int,
        POINTER(hive_aggregator),
        POINTER(hive_tensors),
        POINTER(c_double),
        c_size_t,
        hive_tensors,
        _ERROR,
    ],
    "hive_open": [c_void_p, POINTER(hive_config), _ERROR],
    "hive_close": [None, c_void_p],
    "hive_address": [c_char_p, c_void_p],
    "hive_info": [hive_node_info, c_void_p],
    "hive_fd": [c_int, c_void_p],
    "hive_join": [c_void_p, c_void_p],
    "hive_next_done": [c_void_p, c_void_p],
    "hive_op_status": [c_int, c_void_p],
    "hive_op_message": [c_char_p, c_void_p],
    "hive_op_free": [None, c_void_p],
    "hive_op_progress": [hive_op_bytes, c_void_p],
    "hive_dht_put": [c_void_p, c_void_p, c_char_p, c_char_p, c_size_t, POINTER(hive_put_options)],
    "hive_dht_delete": [c_void_p, c_void_p, c_char_p, POINTER(hive_put_options)],
    "hive_dht_get_many": [c_void_p, c_void_p, POINTER(c_char_p), c_size_t, c_void_p],
    "hive_dht_records": [POINTER(hive_record), c_void_p, c_size_t, POINTER(c_size_t)],
    "hive_call": [c_void_p, c_void_p, c_char_p, _BUNDLE, POINTER(hive_call_options)],
    "hive_op_bundle": [_BUNDLE, c_void_p],
    "hive_op_peer": [POINTER(hive_id), c_void_p],
    "hive_service_open": [c_void_p, c_void_p, POINTER(hive_service_config), _ERROR],
    "hive_service_close": [None, c_void_p],
    "hive_service_next": [c_void_p, c_void_p, c_int],
    "hive_request_time_left_ms": [c_int64, c_void_p],
    "hive_reply": [c_void_p, c_void_p, _BUNDLE],
    "hive_refuse": [None, c_void_p, c_int, c_char_p],
    "hive_averager_open": [c_void_p, c_void_p, POINTER(hive_averager_config), _ERROR],
    "hive_averager_close": [None, c_void_p],
    "hive_collective": [
        c_void_p,
        c_void_p,
        c_int,
        POINTER(hive_tensor),
        c_size_t,
        POINTER(hive_round_options),
    ],
    "hive_average": [
        c_void_p,
        c_void_p,
        POINTER(hive_tensor),
        c_size_t,
        c_double,
        POINTER(hive_round_options),
    ],
    "hive_op_round": [POINTER(hive_round), c_void_p],
    "hive_donor_open": [c_void_p, c_void_p, c_char_p, _ERROR],
    "hive_donor_close": [None, c_void_p],
    "hive_donor_set": [c_int, c_void_p, c_bool, c_double],
    "hive_donor_next": [c_void_p, c_void_p],
    "hive_donor_give": [c_int, c_void_p, _BUNDLE, _ERROR],
    "hive_download": [c_void_p, c_void_p, c_char_p, POINTER(hive_download_options)],
    "hive_progress": [c_void_p, c_void_p, c_char_p],
    "hive_op_run_progress": [POINTER(hive_run_progress), c_void_p],
    "hive_trainer_open": [c_void_p, c_void_p, POINTER(hive_trainer_config), _ERROR],
    "hive_trainer_close": [None, c_void_p],
    "hive_trainer_next": [c_int, c_void_p, c_size_t, POINTER(hive_advice), _ERROR],
    "hive_trainer_skip": [None, c_void_p],
    "hive_trainer_set_metric": [c_int, c_void_p, c_char_p, c_double, _ERROR],
    "hive_trainer_finish": [None, c_void_p],
    "hive_trainer_set_metadata": [c_int, c_void_p, c_char_p, c_size_t, _ERROR],
    "hive_trainer_metadata": [hive_bytes, c_void_p],
    "hive_trainer_save": [c_int, c_void_p, c_char_p, _ERROR],
    "hive_server_open": [c_void_p, c_void_p, POINTER(hive_server_config), _ERROR],
    "hive_server_close": [None, c_void_p],
    "hive_server_save": [c_int, c_void_p, c_char_p, _ERROR],
    "hive_worker_open": [c_void_p, c_void_p, POINTER(hive_worker_config), _ERROR],
    "hive_worker_close": [None, c_void_p],
    "hive_worker_save": [c_int, c_void_p, c_char_p, _ERROR],
    "hive_federation_open": [c_void_p, c_void_p, POINTER(hive_federation_config), _ERROR],
    "hive_federation_close": [None, c_void_p],
    "hive_federation_save": [c_int, c_void_p, c_char_p, _ERROR],
    "hive_split_open": [c_void_p, c_void_p, POINTER(hive_split_config), _ERROR],
    "hive_split_close": [None, c_void_p],
    "hive_split_save": [c_int, c_void_p, c_char_p, _ERROR],
    "hive_server_round": [c_void_p, c_void_p],
    "hive_server_finish": [c_void_p, c_void_p],
    "hive_server_rounds": [c_uint64, c_void_p],
    "hive_worker_next": [c_void_p, c_void_p, c_uint64],
    "hive_federation_join": [c_void_p, c_void_p],
    "hive_federation_round": [c_void_p, c_void_p, c_uint64],
    "hive_split_next": [c_void_p, c_void_p, POINTER(hive_split_result)],
    "hive_op_server_report": [POINTER(hive_server_report), c_void_p],
    "hive_op_instruction": [POINTER(hive_instruction), c_void_p],
    "hive_op_federation_report": [POINTER(hive_federation_report), c_void_p],
    "hive_op_split_task": [POINTER(hive_split_task), c_void_p],
    "hive_expert_host_open": [c_void_p, c_void_p, POINTER(hive_expert_host_config), _ERROR],
    "hive_expert_host_close": [None, c_void_p],
    "hive_expert_host_next": [c_void_p, c_void_p],
    "hive_expert_host_save": [c_int, c_void_p, _ERROR],
    "hive_op_expert_batch": [POINTER(hive_expert_batch), c_void_p],
    "hive_mixture_open": [c_void_p, c_void_p, POINTER(hive_mixture_config), _ERROR],
    "hive_mixture_close": [None, c_void_p],
    "hive_mixture_forward": [c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p],
    "hive_mixture_backward": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p],
    "hive_op_mixture_report": [POINTER(hive_mixture_report), c_void_p],
    "hive_op_cancel": [None, c_void_p],
}


def load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    version = library.hive_abi_version()
    if version != ABI_VERSION:
        raise ImportError(
            f"{path} has ABI version {version}, and this package needs {ABI_VERSION}: "
            "install both from one release of hive.h"
        )
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def _find_library() -> str:
    found = importlib.util.find_spec("hive._library")
    if not found or not found.origin:
        raise ImportError(
            f"{os.path.dirname(__file__)} has no compiled library: install the package with pip"
        )
    return found.origin


lib = load(_find_library())


def c_string(name: str, text: str | os.PathLike[str]) -> bytes:
    if not isinstance(text, str | os.PathLike):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else os.fsencode(text)
    if b"\0" in data:
        raise ValueError(f"{name} holds a zero byte")
    return data


def check_options(options: Any, known: Any) -> None:
    """`known` is the TypedDict that lists them."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"{name!r} is not one of {', '.join(known.__annotations__)}")


AnyStruct = TypeVar("AnyStruct", bound=Structure)
_CHOICES: dict[str, type[IntEnum]] = {
    "codec": Codec,
    "mode": Mode,
    "role": Role,
    "rule": Rule,
    "optimizer": ServerOptimizer,
    "topology": Topology,
}


def fill(struct: AnyStruct, **values: Any) -> AnyStruct:
    """Sets the fields that are not None, and refuses what ctypes would silently cut short."""
    types = {field[0]: field[1] for field in struct._fields_}
    for name, value in values.items():
        if value is None:
            continue
        if types[name] is c_char_p:
            setattr(struct, name, c_string(name, value))
            continue
        if types[name] is hive_aggregator:
            fill_aggregator(getattr(struct, name), value)
            continue
        if name in _CHOICES and not isinstance(value, int):
            choices = (f"hive.{type(each).__name__}.{each.name}" for each in _CHOICES[name])
            raise TypeError(f"{name} is one of {', '.join(choices)}")
        try:
            setattr(struct, name, value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        if isinstance(getattr(struct, name), int) and getattr(struct, name) != value:
            raise ValueError(f"{name} can't be {value!r}")
    return struct


def fill_aggregator(struct: hive_aggregator, value: object) -> hive_aggregator:
    if not isinstance(value, Aggregator):
        raise TypeError("aggregator is such as hive.Aggregator(hive.Rule.MEDIAN)")
    return fill(struct, **value._asdict())


def failure(error: hive_error) -> Error:
    return Error(error.status, error.message.decode(errors="replace"))


def view_bytes(data: bytes) -> hive_bytes:
    """The caller keeps `data` alive."""
    return hive_bytes(ctypes.cast(c_char_p(data), c_void_p), len(data))


def copy_bytes(view: hive_bytes) -> bytes:
    return ctypes.string_at(view.data, view.size) if view.size else b""
