// Calls a compiled model through IREE's own runtime, with no Python, and times the call.
//
//   call_from_c MODEL.vmfb DEVICE LENGTH...
//
// The model takes one f32 tensor with these lengths, which is filled with ones, and its first
// result is printed. DEVICE is local-task or local-sync for the CPU. docs/native.md says how to
// build this.

#include <stdio.h>
#include <stdlib.h>

#include "iree/runtime/api.h"

enum { MAX_RANK = 8, TIMED_CALLS = 1000, SHOWN_ELEMENTS = 16 };

static iree_status_t open_model(iree_runtime_instance_t* instance, const char* path,
                                const char* driver, iree_runtime_session_t** session) {
  iree_hal_device_t* device = NULL;
  IREE_RETURN_IF_ERROR(iree_runtime_instance_try_create_default_device(
      instance, iree_make_cstring_view(driver), &device));
  iree_runtime_session_options_t options;
  iree_runtime_session_options_initialize(&options);
  iree_status_t status = iree_runtime_session_create_with_device(
      instance, &options, device, iree_allocator_system(), session);
  iree_hal_device_release(device);  // The session holds it now.
  IREE_RETURN_IF_ERROR(status);
  return iree_runtime_session_append_bytecode_module_from_file(*session, path);
}

static iree_status_t make_ones(iree_runtime_session_t* session, int rank, char** lengths,
                               iree_hal_buffer_view_t** tensor) {
  iree_hal_dim_t shape[MAX_RANK];
  size_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis] = strtoull(lengths[axis], NULL, 10);
  float* values = (float*)calloc(count, sizeof(float));
  if (!values) return iree_make_status(IREE_STATUS_RESOURCE_EXHAUSTED, "the input is too large");
  for (size_t i = 0; i < count; ++i) values[i] = 1;
  iree_hal_buffer_params_t where = {0};
  where.type = IREE_HAL_MEMORY_TYPE_DEVICE_LOCAL;
  where.usage = IREE_HAL_BUFFER_USAGE_DEFAULT;
  iree_status_t status = iree_hal_buffer_view_allocate_buffer_copy(
      iree_runtime_session_device(session), iree_runtime_session_device_allocator(session), rank,
      shape, IREE_HAL_ELEMENT_TYPE_FLOAT_32, IREE_HAL_ENCODING_TYPE_DENSE_ROW_MAJOR, where,
      iree_make_const_byte_span(values, count * sizeof(float)), tensor);
  free(values);
  return status;
}

// It returns when the results are ready. They stay in `call` until it is reset.
static iree_status_t invoke(iree_runtime_call_t* call, iree_hal_buffer_view_t* input) {
  iree_runtime_call_reset(call);
  IREE_RETURN_IF_ERROR(iree_runtime_call_inputs_push_back_buffer_view(call, input));
  return iree_runtime_call_invoke(call, 0);
}

static iree_status_t show_and_time(iree_runtime_call_t* call, iree_hal_buffer_view_t* input) {
  iree_string_view_t signature =
      iree_vm_function_lookup_attr_by_name(&call->function, IREE_SV("dotfuse"));
  printf("signature: %.*s\n", (int)signature.size, signature.data);

  iree_hal_buffer_view_t* result = NULL;
  IREE_RETURN_IF_ERROR(invoke(call, input));
  IREE_RETURN_IF_ERROR(iree_runtime_call_outputs_pop_front_buffer_view(call, &result));
  iree_status_t status =
      iree_hal_buffer_view_fprint(stdout, result, SHOWN_ELEMENTS, iree_allocator_system());
  iree_hal_buffer_view_release(result);
  IREE_RETURN_IF_ERROR(status);

  iree_time_t start = iree_time_now();
  for (int i = 0; i < TIMED_CALLS; ++i) {
    IREE_RETURN_IF_ERROR(invoke(call, input));
  }
  printf("\n%.1f us a call\n", (iree_time_now() - start) / 1e3 / TIMED_CALLS);
  return iree_ok_status();
}

int main(int argc, char** argv) {
  if (argc < 3 || argc > 3 + MAX_RANK) {
    fprintf(stderr, "usage: %s MODEL.vmfb DEVICE LENGTH...\n", argv[0]);
    return 2;
  }
  iree_runtime_instance_options_t options;
  iree_runtime_instance_options_initialize(&options);
  iree_runtime_instance_options_use_all_available_drivers(&options);

  iree_runtime_instance_t* instance = NULL;
  iree_runtime_session_t* session = NULL;
  iree_hal_buffer_view_t* input = NULL;
  iree_runtime_call_t call = {0};
  iree_status_t status = iree_runtime_instance_create(&options, iree_allocator_system(), &instance);
  if (iree_status_is_ok(status)) status = open_model(instance, argv[1], argv[2], &session);
  if (iree_status_is_ok(status)) status = make_ones(session, argc - 3, argv + 3, &input);
  if (iree_status_is_ok(status))
    status = iree_runtime_call_initialize_by_name(session, IREE_SV("module.main"), &call);
  if (iree_status_is_ok(status)) status = show_and_time(&call, input);

  int failed = !iree_status_is_ok(status);
  if (failed) iree_status_fprint(stderr, status);
  iree_status_free(status);
  iree_runtime_call_deinitialize(&call);
  iree_hal_buffer_view_release(input);
  iree_runtime_session_release(session);
  iree_runtime_instance_release(instance);
  return failed;
}
