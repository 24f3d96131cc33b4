/* fused_gru's operators for a program that has libtorch 2.11 or later, and no Python. With them, an
 * AOTInductor package runs its GRUs on the fused CPU kernels, on torch's threads.
 *
 *   if (const char* problem = fused_gru_register_torch_operators()) fail(problem);
 *   torch::inductor::AOTIModelPackageLoader model("model.pt2");
 *   std::vector<at::Tensor> outputs = model.run(inputs);
 */
#ifndef FUSED_GRU_TORCH_H
#define FUSED_GRU_TORCH_H

#ifdef __cplusplus
extern "C" {
#endif

/* Defines fused_gru::gru and fused_gru::frozen_gru, for inference, until the process ends. Call it
 * before loading a package. Any thread may call it, any number of times, and it never throws.
 *
 * Returns null once the operators are defined. Otherwise it changes nothing, and returns a message
 * that lasts until the thread's next call: libtorch is not loaded, it is too old, or the Python
 * package has defined the operators already.
 */
__attribute__((visibility("default"))) const char* fused_gru_register_torch_operators(void);

#ifdef __cplusplus
}
#endif

#endif
