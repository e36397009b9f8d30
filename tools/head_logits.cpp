// Writes the logits that llama.cpp's multi-token head gives, as raw floats, for make_head_fixtures.py.
//
//     head_logits MODEL.gguf HEAD.gguf PROMPT_LENGTH TOKEN...
//
// The model reads the prompt. The head then takes each later token in turn, starting from the
// model's last hidden row and going on from its own, as llama.cpp's speculation does.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

using Row = std::vector<float>;

static llama_context *load(const char *path, bool is_head) {
    auto model = llama_model_default_params();
    model.load_mtp = is_head;
    auto settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (is_head) settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    auto *context = llama_init_from_model(llama_model_load_from_file(path, model), settings);
    if (!context) std::exit(1);
    llama_set_embeddings_nextn(context, true, is_head);
    return context;
}

// Reads one token, beside a hidden row if there is one, and returns the new hidden row.
static Row step(llama_context *context, llama_token token, llama_pos position, const Row *hidden) {
    auto *batch = llama_batch_ext_init(context);
    const int index = llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, index, &position);
    llama_batch_ext_set_output_logits(batch, index, true);
    if (hidden) llama_batch_ext_set_embd_token(batch, index, {hidden->data(), 1, hidden->size()});
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) std::exit(1);
    llama_batch_ext_free(batch);
    const float *row = llama_get_embeddings_nextn_ith(context, 0);
    return Row(row, row + llama_model_n_embd_out(llama_get_model(context)));
}

int main(int count, char **arguments) {
    llama_backend_init();
    auto *model = load(arguments[1], false);
    auto *head = load(arguments[2], true);
    const int prompt = std::atoi(arguments[3]);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(model)));

    Row hidden(llama_model_n_embd_out(llama_get_model(model)));
    for (int position = 0; position < count - 4; position++) {
        const llama_token token = std::atoi(arguments[4 + position]);
        if (position < prompt) {
            step(head, token, position, &hidden);
            hidden = step(model, token, position, nullptr);
        } else {
            hidden = step(head, token, position, &hidden);
            std::fwrite(llama_get_logits_ith(head, 0), sizeof(float), vocabulary, stdout);
        }
    }
}
