"""A causal transformer in GPT-2's style, of so few operations that a CPU trains it in seconds."""

from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

WIDTH, HEADS, LAYERS = 32, 2, 2


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, rows: int) -> Tensor:
        """`x` has a row for each token, of `rows` sequences that lie end to end."""
        qkv = self.qkv(self.attention_norm(x)).view(rows, -1, 3 * HEADS, WIDTH // HEADS)
        mixed = scaled_dot_product_attention(*qkv.transpose(1, 2).chunk(3, 1), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(-1, WIDTH))
        return x + self.down(gelu(self.up(self.mlp_norm(x))))


class SmallGpt(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(length, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        """The logits, with a row for each token."""
        x = (self.embedding(ids) + self.positions.weight).flatten(0, 1)
        for layer in self.layers:
            x = layer(x, len(ids))
        return self.head(self.norm(x))
