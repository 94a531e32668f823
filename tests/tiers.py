"""Which tests run first, and which only on request."""

# Parts of the names of the tests that `-m quick` runs.
QUICK = (
    "test_heads.py",
    "tests/prompts/",
    "test_precision.py::test_split_products_keep",
    "test_gated.py",
    "test_store.py",
    "test_every_heads_effect_matches_transformers[llama-zero",
    "test_every_heads_effect_matches_transformers[t5-patch",
    "test_any_stack_of_gates_matches_a_loop[extra1",
    "test_gradients_agree_with_finite_differences[patch",
    "test_each_method_equals_a_loop[True-options1",
    "test_a_sweep_prints_and_stores",
    "test_its_runs_open_whole",
)

# The cases that only `-m slow` and `.ci/run --all` run, which keeps CI within its time. Each repeats a check on one
# more model or size, or is a long worked example. A new case is not listed, and so always runs.
# `test_what_works.py` has too many cases to list, and marks its own.
SLOW_CASES = {
    # The heads and logits of every family are always checked, and parts and edges for each layout of a block.
    "test_every_parts_effect_matches_hooks": (
        "bert-mean gemma-patch gemma2-patch gemma3_multimodal-patch gpt_neo-patch ministral-patch ministral3-patch "
        "mistral-patch olmo3-patch opt-patch qwen2-patch qwen3-patch qwen3_moe-patch smollm3-patch t5-mean "
        "gemma4-patch gemma4_moe-patch gpt_oss-patch gptj-patch phi3-patch gemma3-zero"
    ),
    "test_a_neurons_effect_equals_that_of_zeroing_its_weights": "gemma2 gpt_neox t5",
    "test_edges_match_hooks": (
        "gemma gemma2 gemma3 gemma3_multimodal gpt_neo gptj ministral ministral3 olmo2 olmo3 opt phi3 qwen2 qwen3 "
        "qwen3_moe smollm3 gpt_oss"
    ),
    "test_a_pruned_model_has_the_effects_that_transformers_found": "gemma4 gemma4_moe gpt_oss",
    "test_patterns_match_transformers": "gemma4 gpt_oss",
    "test_cached_decoding_equals_a_whole_pass_at_every_step": (
        "olmo3 gpt_neo gptj opt_post_norm mixtral phi3 gpt_oss gemma4"
    ),
    "test_pruning_twice_and_emptying_a_layer_equals_gating": "llama_linear qwen2 distilbert_classifier phi3 gptj",
    "test_sweeps_match_the_reference": (
        "gpt2.ioi_32.mean gpt2.ioi_32.zero distilgpt2.capitals_multi_token.zero gpt2.ioi_mixed_14.mean "
        "smollm2-135m.ioi_mixed_14.zero"
    ),
    "test_encoders_and_t5_match_transformers": "bert-base-uncased roberta-base t5-small",
    "test_real_models_write_and_score_as_in_transformers": "openai-community/gpt2",
    "test_every_float32_program_lowers_for_cuda_and_tpu_and_rounds_no_product": "t5-False",
    "test_gates_follow_the_experiments_own_layout": "mean-mlp,k-function patch-head,pattern-function zero-head-loaded",
    "test_recorded_encoders_agree_with_an_example_run_alone": "bert",
    "test_what_is_written_adds_up_to_the_next_stream": "llama olmo2",
    "test_an_experiment_on_edges_has_parts_to_record": "function",
    "test_the_lens_on_the_last_stream_is_the_models_output": "bert",
    "test_a_sweep_steers_each_part": "loaded-project-out own-add",
    "test_a_list_of_strengths_has_a_row_for_each": "loaded-add own-project-out",
    "test_a_sweep_takes_one_strength": "own",
    "test_strength_is_one_minus_the_scale_of_any_ablation": "mean patch",
    "test_edges_are_steered_by_their_senders_vectors": "own",
    "test_a_traced_array_has_the_gradient_of_finite_differences": "loaded-ProjectOut own-Add",
    "test_a_jitted_function_tells_experiments_with_other_vectors_apart": "own",
    "test_controls_are_random_directions_of_the_same_size": "loaded-project-out own-add",
    "test_gated_takes_a_steering_as_a_pytree": "add",
    "test_a_reference_is_of_the_features_and_not_of_the_host": (
        "mean-function patch-loaded patch-function template-loaded template-function"
    ),
    "test_gated_is_exact_at_one_and_has_the_gradient": "loaded",
    "test_local_devices_share_a_sweep": "8",
    "test_gated_parts_with_shared_keys_or_an_encoder_match_hooks": "t5",
    "test_a_cache_of_gated_keys_equals_a_whole_pass": "t5",
    "test_attention_inside_shard_map": "sweeps",
    "test_examples_run": "any-model circuits generation models neurons parts pruning scale steering training-loop",
    "test_each_strength_writes_what_a_loop_does": "dict-False dict-True zero-False zero-True",
    "test_a_loaded_model_under_jit_matches_the_plain_loop": "head-mean-None head-template-0.1@A,2.3@end,1.0",
    "test_references_are_over_the_whole_stream": "restore template",
    "test_skipping_tokens_leaves_edges_as_they_are": "False",
    "test_changes_in_parts_and_edges": "loaded-parts cores-parts cores-edge own-edge",
    "test_edges_are_gated_rightly_or_refused": "2 3 6 8",
    "test_parts_are_gated_and_recorded_rightly_or_refused": "5 6 7 8",
    "test_random_gates_by_example_and_position_match_a_loop": (
        "head,mlp,resid,q,k,v,pattern-template-rows1 edge-mean-rows3"
    ),
    "test_the_position_sweep_agrees_with_a_plain_loop": "zero",
    "test_paths_ablate_a_senders_edges_into_all_receivers_together": "mean",
    "test_gradients_reach_every_stack": "bert",
    "test_each_path_lowers_as_the_device_would_get_it": (
        "heads_and_MLPs_zeroed-float32-tpu bfloat16_checkpoint-float32-tpu float16_checkpoint-float32-tpu "
        "edges_patched-float32-tpu gradients-float32-tpu own_model_effects-float32-tpu"
    ),
}
# Whole tests, of what a quicker test checks on a tiny model, from Python, or on one more search for a circuit.
SLOW_TESTS = (
    "test_features_take_given_values_and_steering",
    "test_a_feature_at_one_position",
    "test_every_analysis_takes_features",
    "test_a_circuit_of_features_has_the_metric_that_it_reports",
    "test_modules_serve_as_a_dictionary_and_can_be_pickled",
    "test_changes_in_bfloat16_stay_close",
    "test_an_identity_dictionary_with_all_features_off_equals_ablating_its_host",
    "test_a_functions_examples_can_come_in_batches",
    "test_effects_follow_each_traced_vector",
    "test_paths_take_a_vector_for_each_sender_and_prune_takes_none",
    "test_steering_in_batches_and_in_bfloat16",
    "test_every_analysis_says_that_it_steered",
    "test_a_circuit_of_named_edges_may_lead_through_the_others",
    "test_a_circuit_resumes_in_every_fold",
    "test_a_circuits_graph_is_evaluated_again",
    "test_bfloat16_keeps_the_median_heads_effects",
    "test_the_gradient_of_effects_in_the_weights",
    "test_controls_for_the_new_tokens_are_not_drawn_from_an_encoder",
    "test_edges_that_stayed_on_come_first",
    "test_gpt2_as_a_plain_function_matches_the_reference",
    "test_gpt2_has_its_known_heads_shares_and_patterns",
    "test_orders_that_suit_only_their_own_examples_give_a_larger_circuit",
    "test_products_in_terms_match_the_reference",
    "test_a_circuits_largest_scores_give_its_curve",
    "test_one_of_two_commands_writes_the_results",
    "test_the_notebook_prints_and_draws_what_it_shows",
)


def is_quick(item):
    return any(part in item.nodeid for part in QUICK)


def is_slow(item):
    test, _, case = item.name.removesuffix("]").partition("[")
    return test in SLOW_TESTS or case in SLOW_CASES.get(test, "").split()
