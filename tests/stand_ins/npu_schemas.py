"""The schemas of torch_npu's operators, by release. Unused quantisation arguments are left out."""

_INPUTS = "Tensor query, Tensor key, Tensor value"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_WINDOW = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0"
)
_LISTS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_TENSORS = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODES = (
    "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
    'str softmax_layout="", Tensor? sink=None'
)
_FORWARD = f"{_INPUTS}, int head_num, str input_layout, {_MASKS}, float scale=1., {_WINDOW}"
_BACKWARD = (
    f"{_INPUTS}, Tensor dy, int head_num, str input_layout, *, {_MASKS}, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    f"Tensor? attention_in=None, float scale_value=1., {_WINDOW}"
)
_FOUR = "Tensor, Tensor, Tensor, Tensor"

_EVERY_RELEASE = [
    f"npu_fusion_attention_grad({_BACKWARD}, int seed=0, int offset=0, int numels=0, {_LISTS}, "
    f"{_MODES}) -> ({_FOUR}, Tensor)",
    f"npu_fused_infer_attention_score({_INPUTS}, *, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? block_table=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, '
    "int sparse_mode=0, int inner_precise=0, int block_size=0, bool softmax_lse_flag=False) "
    "-> (Tensor, Tensor)",
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
    "Tensor? group_list=None, int? split_item=0, int? group_type=None, int? group_list_type=0, "
    "int? act_type=0) -> Tensor[]",
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
]

SCHEMAS = {
    "2.9": [
        *_EVERY_RELEASE,
        f"npu_fusion_attention({_FORWARD}, {_LISTS}, {_MODES}) -> ({_FOUR}, int, int, int)",
    ],
    "2.13": [
        *_EVERY_RELEASE,
        f"npu_fusion_attention({_FORWARD}, {_LISTS}, {_MODES}, Tensor? dropout_mask=None, "
        f"int seed=0, int offset=0) -> ({_FOUR}, int, int, int)",
        f"npu_fusion_attention_v3({_FORWARD}, {_TENSORS}, {_MODES}) -> ({_FOUR}, Tensor, Tensor)",
        f"npu_fusion_attention_grad_v3({_BACKWARD}, Tensor? seed=None, Tensor? offset=None, "
        f"{_TENSORS}, {_MODES}) -> ({_FOUR}, Tensor)",
        f"npu_block_sparse_attention({_INPUTS}, Tensor block_sparse_mask, int[] block_shape, *, "
        "str q_input_layout='TND', str kv_input_layout='TND', int num_key_value_heads=1, "
        "float scale_value=0.0, int inner_precise=1, int[]? actual_seq_lengths=None, "
        "int[]? actual_seq_lengths_kv=None, int? softmax_lse_flag=0) -> (Tensor, Tensor)",
        f"npu_block_sparse_attention_backward(Tensor d_out, {_INPUTS}, Tensor attention_out, "
        "Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, "
        "int[]? actual_seq_lengths, int[]? actual_seq_lengths_kv, str q_input_layout, "
        "str kv_input_layout, int num_key_value_heads, float scale_value) "
        "-> (Tensor, Tensor, Tensor)",
    ],
}
